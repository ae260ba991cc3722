package main

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/version"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// program writes the headers of an executable with one segment.
func program(t *testing.T, machine elf.Machine, segment elf.ProgType) string {
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(machine), Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var content bytes.Buffer
	expect.NoError(t, binary.Write(&content, binary.LittleEndian, header))
	expect.NoError(t, binary.Write(&content, binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
	path := filepath.Join(t.TempDir(), "program")
	expect.NoError(t, os.WriteFile(path, content.Bytes(), 0o600))
	return path
}

func inputsOf(server, runner string) inputs {
	return inputs{server: server, runner: runner, license: "../../LICENSE", version: version.Info{BuildDate: "2026-01-02T03:04:05Z"}}
}

func TestTheProgramsDecideThePlatform(t *testing.T) {
	amd64, arm64 := program(t, elf.EM_X86_64, elf.PT_LOAD), program(t, elf.EM_AARCH64, elf.PT_LOAD)
	for path, want := range map[string]string{amd64: "linux/amd64", arm64: "linux/arm64"} {
		image, err := inputsOf(path, path).image()
		expect.NoError(t, err)
		config, err := image.ConfigFile()
		expect.NoError(t, err)
		expect.Equal(t, "platform", config.Platform().String(), want)
	}
	for cause, in := range map[string]inputs{
		"is not static":              inputsOf(program(t, elf.EM_X86_64, elf.PT_INTERP), amd64),
		"not for amd64 or arm64":     inputsOf(program(t, elf.EM_S390, elf.PT_LOAD), amd64),
		"is not a program for Linux": inputsOf("../../LICENSE", amd64),
		"is for arm64, and":          inputsOf(arm64, amd64),
	} {
		if _, err := in.image(); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error that says %q", err, cause)
		}
	}
}

func TestTheSameInputsGiveTheSameArchive(t *testing.T) {
	name, err := imageName("crowsnest", "v1")
	expect.NoError(t, err)
	archive := func() []byte {
		static, path := program(t, elf.EM_X86_64, elf.PT_LOAD), filepath.Join(t.TempDir(), "image.tar")
		image, err := inputsOf(static, static).image()
		expect.NoError(t, err)
		expect.NoError(t, writeArchive(path, name, image))
		content, err := os.ReadFile(path)
		expect.NoError(t, err)
		return content
	}
	if !bytes.Equal(archive(), archive()) {
		t.Error("the archives differ")
	}
}

func TestImageName(t *testing.T) {
	for given, want := range map[string]string{
		"localhost/server":             "localhost/server:v1.38.0_crowsnest.v0.1.0",
		"example.com:5000/team/server": "example.com:5000/team/server:v1.38.0_crowsnest.v0.1.0",
		"example.com/server:mine":      "example.com/server:mine",
		"example.com/Server":           "must be lowercase",
		"":                             "is not the name of an image",
		"a.b/c@sha256:" + strings.Repeat("0", 64): "has a digest",
	} {
		name, err := imageName(given, "v1.38.0+crowsnest.v0.1.0")
		if err == nil && name.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v and %v, want %q", given, name, err, want)
		}
	}
}
