# From the repository's root: docker build -f example/deploy/Dockerfile -t crowsnest-example:dev .
FROM golang:1.27.3 AS build
WORKDIR /src
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /crowsnest-example ./example/cmd/crowsnest-example

FROM scratch
COPY --from=build /crowsnest-example /crowsnest-example
USER 65532:65532
ENTRYPOINT ["/crowsnest-example"]
