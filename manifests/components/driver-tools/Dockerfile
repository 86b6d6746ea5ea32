# The root of the ready-made drivers, for nodes that lack their tools. jq is for FlexVolume drivers.
# docker build -t registry.example/driver-tools:0.3.0 manifests/components/driver-tools
FROM docker.io/library/debian:13-slim
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      btrfs-progs ca-certificates cifs-utils curl e2fsprogs fuse3 git glusterfs-client jq lvm2 mount \
      netbase nfs-common openssh-client thin-provisioning-tools udev util-linux xfsprogs \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists /usr/share/doc /usr/share/locale /usr/share/man
# Debian's rclone is too old to take new keys while it runs.
COPY --from=docker.io/rclone/rclone:1.73.3 /usr/local/bin/rclone /usr/bin/rclone
