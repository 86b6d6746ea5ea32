#!/bin/sh
# Prints an image archive that has some of this machine's programs: `root-image.sh NAME SETUP PROGRAM...`.
# SETUP is shell text that runs in the image's folder before it is packed.
set -eu
name=$1 setup=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/root/bin"
cd "$work/root"
for program; do
  file=$(which "$program")
  rm -f "bin/$program"
  cp "$file" "bin/$program"
  [ "$program" != busybox ] || bin/busybox --install bin
  for library in $(ldd "$file" 2>/dev/null | grep -o '/[^ ]*'); do install -D "$library" ".$library"; done
done
# Each name gives another digest.
echo "$name" >name
sh -ec "$setup"
tar -cf ../layer.tar .
cd ..
architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
cat >config.json <<END
{"architecture": "$architecture", "os": "linux", "config": {"Env": ["PATH=/opt/bin:/bin", "GREETING=from the image"], "User": "65534"},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -d' ' -f1)"]}}
END
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$name\"], \"Layers\": [\"layer.tar\"]}]" >manifest.json
tar -cf - layer.tar config.json manifest.json
