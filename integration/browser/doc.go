// Package browser drives the example's live page in headless Chromium. Run it with "make browser-test".
//
// Its tests need the build tag "browser", and chromium on PATH. If CROWSNEST_SCREENSHOT names a
// file, a picture of the page is written there. If CROWSNEST_LAYOUTS names a folder, it gets pictures
// of the page with long values, at each width that is tested.
package browser
