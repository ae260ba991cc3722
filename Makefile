export GOTOOLCHAIN = go1.27.3
# The image needs a static server. With one setting for all, every target shares the compiled packages.
export CGO_ENABLED = 0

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

bin/kine-%:
	mkdir -p $@.build
	cd $@.build && echo 'module kine' > go.mod && \
		go get github.com/k3s-io/kine@v$* && \
		CGO_ENABLED=1 go build -o ../kine-$* github.com/k3s-io/kine
	rm -r $@.build

## Run the example server on embedded etcd; pass flags as ARGS="--secure-port 9443".
.PHONY: run
run:
	go build -o bin/ ./example/cmd/crowsnest-example
	@exec bin/crowsnest-example $(ARGS)

## Drive the example behind a real kube-apiserver; needs kube-apiserver, kubectl and curl on PATH.
.PHONY: e2e
e2e:
	go test -tags e2e -count=1 -timeout 20m -v ./integration/e2e

## Check that the last commit can be fetched, built against and installed from outside the checkout.
.PHONY: install-test
install-test:
	go mod download
	go test -tags install -count=1 -timeout 20m ./integration/install

## Run a controller-runtime reconciler on package informer.
.PHONY: controller-runtime-test
controller-runtime-test:
	go -C integration/controllerruntime test -count=1 ./...

## Build bin/crowsnest-apiserver: upstream's kube-apiserver on Crowsnest. See docs/kube-apiserver.md.
.PHONY: crowsnest-apiserver
IN_APISERVER = cd apiserver && version=$$(./ldflags.sh $$(go list -m -f '{{.Version}}' k8s.io/kubernetes))
crowsnest-apiserver:
	$(IN_APISERVER) && go build -ldflags "$$version" -o ../bin/crowsnest-apiserver .

## Write bin/crowsnest-apiserver-ARCH.tar, an OCI image of that server. ARCH is amd64 or arm64; IMAGE is its name.
.PHONY: image
ARCH ?= $(shell go env GOHOSTARCH)
IMAGE ?= localhost/crowsnest-apiserver
image:
	@case '$(ARCH)' in amd64 | arm64) ;; *) echo 'ARCH must be amd64 or arm64, not "$(ARCH)"' >&2; exit 1 ;; esac
	$(IN_APISERVER) && programs=../bin/linux-$(ARCH) && \
		GOOS=linux GOARCH=$(ARCH) go build -ldflags "-s -w $$version" -o $$programs/ . k8s.io/component-base/logs/kube-log-runner && \
		go run -ldflags "$$version" ./image -server $$programs/apiserver -runner $$programs/kube-log-runner -license ../LICENSE \
			-name '$(IMAGE)' -out ../bin/crowsnest-apiserver-$(ARCH).tar
	@echo 'The archive is bin/crowsnest-apiserver-$(ARCH).tar'

## Start that server on stock, on Crowsnest and on stock again, over one etcd, and its image with kubeadm's flags.
.PHONY: apiserver-test
apiserver-test: crowsnest-apiserver image
	go -C apiserver test -count=1 -timeout 20m ./...

.PHONY: bin/kube-run
bin/kube-run: crowsnest-apiserver
	go build -o bin/ ./example/cmd/kube-run

## Run that server on embedded etcd; pass flags as ARGS="--secure-port 7443 -- --crowsnest=false".
.PHONY: kube-run
kube-run: bin/kube-run
	@exec bin/kube-run $(ARGS)

## Test it on etcd and on kine, and run apiextensions-apiserver's tests; needs kubectl, kube-controller-manager, curl and a C compiler.
.PHONY: kube-test
KUBE_TEST = go test -tags kube -count=1 -timeout 30m
kube-test: bin/kube-run bin/kine-0.17.8
	$(KUBE_TEST) -p 1 -skip '^TestKubernetes$$' ./integration/kube ./integration/upstream
	CROWSNEST_TEST_KINE="$(CURDIR)/bin/kine-0.17.8" $(KUBE_TEST) -skip '^TestKubeRun$$' ./integration/kube

## Run Kubernetes' own tests of its API server on Crowsnest (about 30 minutes); ONLY=TestName picks some.
.PHONY: upstream-test
upstream-test: bin/etcd-3.7.5
	CROWSNEST_TEST_UPSTREAM_ETCD="$(CURDIR)/$<" go test -tags kube -count=1 -timeout 90m -v -run '^TestKubernetes$$/$(ONLY)' ./integration/upstream

## Measure Crowsnest beside the stock cacher (under half an hour). Pass flags in BENCH; see bench/README.md.
.PHONY: bench
bench: crowsnest-apiserver
	go run ./bench $(value BENCH)

## Measure the cache's memory alone, in seconds. BENCH='-from pods.json' takes your own objects.
.PHONY: bench-memory
bench-memory:
	go run ./bench -rows '^heap-(fill|updated)$$' -repetitions 1 $(value BENCH)

## Run every benchmark row at a small size; fails only if a run is invalid.
.PHONY: bench-quick
bench-quick: crowsnest-apiserver
	go run ./bench -quick -extended -objects 200 -out bench/out/quick $(value BENCH)

## Write the last `make bench` into bench/results.md, docs/performance.md and its chart.
.PHONY: bench-publish
bench-publish:
	go run ./bench -publish docs/performance.md

## Tidy all modules; with TIDY=-diff, only check that they are tidy.
.PHONY: tidy
tidy:
	go mod tidy $(TIDY)
	go -C apiserver mod tidy $(TIDY)
	go -C integration/controllerruntime mod tidy $(TIDY)

## Run the same tests as `test` under the race detector.
.PHONY: race
# These two fill a small machine by themselves, and would miss their deadlines beside others.
RACE_ALONE = cases|dropin
race: export CGO_ENABLED = 1
# By default the detector maps its shadow memory anew for each large allocation, which interrupts every core.
race: export GORACE := clear_shadow_mmap_threshold=1073741824 $(GORACE)
race:
	go test -race -timeout 30m $$(go list ./... | grep -Ev '/integration/($(RACE_ALONE))$$')
	go test -race -timeout 30m -p 1 $$(go list ./... | grep -E '/integration/($(RACE_ALONE))$$')

## Lint all code, tests too.
.PHONY: lint
LINT = go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0 run
lint:
	$(LINT)
	cd apiserver && $(LINT)
	cd integration/controllerruntime && $(LINT)

## Run the robustness test round after round for SOAK; SEED=n starts from a seed that it printed.
.PHONY: soak
SOAK ?= 20m
SEED ?= 0
soak:
	go test -count=1 -timeout 0 -v -run '^TestSoak$$' ./integration/robustness -soak $(SOAK) -seed $(SEED)

## Test the Prometheus alert rules and the dashboard's queries; needs promtool on PATH.
.PHONY: alerts-test
alerts-test:
	@command -v promtool >/dev/null || { echo "promtool is not on PATH. It comes with Prometheus: 'apt-get install prometheus', or https://prometheus.io/download/" >&2; exit 1; }
	promtool check rules docs/alerts/rules.yaml
	promtool test rules docs/alerts/rules_test.yaml
	go test -tags promtool -count=1 -run '^TestPromtool' ./integration/dropin

## Run the conformance tests on older etcd releases. Needs etcd 3.4.23 on PATH.
.PHONY: compat
compat: bin/etcd-3.5.37 bin/etcd-3.6.18
	@etcd --version 2>/dev/null | grep -q '^etcd Version: 3\.4\.23$$' || { \
		echo 'make compat needs etcd 3.4.23 on PATH. On Debian 12: apt-get install etcd-server (its service need not run).' >&2; \
		exit 1; }
	CROWSNEST_TEST_ETCD="$$(command -v etcd)" go test -count=1 ./integration/conformance/oldetcd
	CROWSNEST_TEST_ETCD="$(CURDIR)/bin/etcd-3.5.37" go test -count=1 ./integration/conformance
	CROWSNEST_TEST_ETCD="$(CURDIR)/bin/etcd-3.6.18" go test -count=1 ./integration/conformance

## Run the conformance tests, the restart cases and the guarantee checkers on kine; needs a C compiler.
.PHONY: kine-test
KINE_CASES = ^Test(Kine|RelistStorm|RecreatedStorage|Backfill|StaleClients|NoBackfill|StuckBackfill|EtcdRestart|ReplacedStorage)
kine-test: export CROWSNEST_TEST_KINE = $(CURDIR)/bin/kine-0.17.8
kine-test: bin/kine-0.17.8 bin/kine-0.16.4
	go test -count=1 -p 1 -timeout 20m ./integration/conformance ./integration/robustness
	go test -count=1 -run '$(KINE_CASES)' ./integration/cases
	CROWSNEST_TEST_KINE="$(CURDIR)/bin/kine-0.16.4" go test -count=1 -run '^TestKine' ./integration/cases

## Fail if cacher or a subpackage breaks with the last release in a way that CHANGELOG.md does not name.
.PHONY: apidiff
RELEASED = bd2c5be
apidiff:
	.ci/apidiff $(RELEASED)

## Drive the example's live page in headless Chromium; needs chromium on PATH.
.PHONY: browser-test
browser-test:
	go test -tags browser -count=1 -timeout 20m -v ./integration/browser
