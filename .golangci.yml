version: "2"
run:
  build-tags: [browser, e2e, install, kube, promtool]
linters:
  default: standard
  enable: [copyloopvar, durationcheck, misspell, nolintlint, unconvert]
  settings:
    misspell:
      ignore-rules: [creater] # as Kubernetes spells it
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
