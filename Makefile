export GOTOOLCHAIN = go1.27.3

## Run every test that needs only Go.
.PHONY: test
test:
	go test -timeout 20m ./...
