# List the recipes
default:
    @just --list

# Start a local cluster, install Flexor and show it at work
demo:
    scripts/demo

# Run the tests; or those whose names hold one of the arguments; or with `vm`, the virtual machine's
test *names:
    scripts/test {{names}}

# Check formatting, clippy's lints, the shell scripts and the Helm chart
lint:
    scripts/lint

# Format the code, including the modules that a macro declares
fmt:
    cargo fmt --all -- src/volumes/live/sources/*.rs

# Write target/flexor-image.tar
image:
    scripts/tools buildah static-libc
    scripts/image

# Write target/driver-tools-image.tar
driver-tools:
    scripts/driver-tools

# Write the files of a release to target/dist
release:
    scripts/release

# Build the crate's package, and check that cargo install works from it and from git
package:
    scripts/package

# Regenerate crds/ and the field reference
crds:
    cargo run --quiet -- crds --write-to crds
    FLEXOR_WRITE_DOCS=1 cargo test --quiet --test docs fields

# Mix churn, edits, upgrades and faults, then check that nothing is wrong or left over
soak seconds="900" seed="1":
    FLEXOR_SOAK_SECONDS={{seconds}} FLEXOR_SOAK_SEED={{seed}} scripts/test soak

# Measure Flexor beside the kubelet and a bare watch; or only the parts that scripts/bench names
bench *parts:
    scripts/bench {{parts}}

# Run each fuzz target, or the named ones, for this long
fuzz seconds="300" *targets:
    scripts/fuzz {{seconds}} {{targets}}

# Take the local cluster down
down:
    lab/lab down
