// Image writes an OCI image that takes the place of upstream's kube-apiserver image. It needs no
// daemon and pulls no base image. "make image" builds the programs and runs it, linked with the server's version.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"

	"k8s.io/component-base/version"
)

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("image: ", err)
	}
}

func run() error {
	in := inputs{version: version.Get()}
	flag.StringVar(&in.server, "server", "", "`path` of a static crowsnest-apiserver for Linux")
	flag.StringVar(&in.runner, "runner", "", "`path` of kube-log-runner, built like the server")
	flag.StringVar(&in.license, "license", "", "`path` of the licence")
	repository := flag.String("name", "", "the image's `name`; without a tag, it gets the version")
	out := flag.String("out", "", "`path` of the archive to write")
	flag.Parse()
	if flag.NArg() > 0 || *out == "" {
		return errors.New(`run it through "make image"`)
	}

	name, err := imageName(*repository, in.version.GitVersion)
	if err != nil {
		return err
	}
	image, err := in.image()
	if err != nil {
		return err
	}
	if err := writeArchive(*out, name, image); err != nil {
		return err
	}
	fmt.Printf("The image is %s\n", name)
	return nil
}
