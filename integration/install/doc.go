// Package install checks that the committed module can be used from outside its
// checkout: fetched by git or as a module zip, built against, and installed from.
//
// The tests compile a good deal and add to the module cache while they run, so
// they sit behind the build tag install. Run them with "make install-test".
package install
