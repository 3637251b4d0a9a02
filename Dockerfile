# `cargo xtask image` lays out the same files, so its image and this one are alike.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo xtask image --root /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin HOME=/tmp
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/stallage"]
CMD ["serve"]
