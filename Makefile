export GOTOOLCHAIN = go1.27.3

## Run every test that needs only Go.
.PHONY: test
test:
	go test -timeout 20m ./...

# Each release is built in a scratch module, so that this one's go.mod keeps a single etcd.
bin/etcd-%:
	mkdir -p $@.build
	cd $@.build && echo 'module etcd' > go.mod && \
		go get go.etcd.io/etcd/server/v3@v$* && \
		go build -o ../etcd-$* go.etcd.io/etcd/server/v3
	rm -r $@.build

## Run the example server on embedded etcd; pass flags as ARGS="--secure-port 9443".
.PHONY: run
run:
	go build -o bin/ ./example/cmd/crowsnest-example
	@exec bin/crowsnest-example $(ARGS)
