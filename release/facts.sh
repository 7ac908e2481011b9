# shellcheck shell=bash disable=SC2034
# What every part of a release says about it. Cargo.toml is the one place that has the version.

REPO=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
PATH=$REPO/target/tools-publish/bin:$REPO/target/tools-cross/bin:$PATH:$HOME/.cargo/bin
package_field() { cargo metadata --manifest-path "$REPO/Cargo.toml" --no-deps --format-version 1 | jq -er ".packages[] | select(.name == \"edgegate\").$1"; }
VERSION=$(package_field version)
DESCRIPTION=$(package_field description)
COMMIT=$(git -C "$REPO" rev-parse HEAD)
SOURCE_DATE_EPOCH=$(git -C "$REPO" log -1 --format=%ct)
export SOURCE_DATE_EPOCH
umask 022

# tar, with nothing in the archive that depends on who ran it, or when.
pack() { tar --format=gnu --sort=name --mtime="@$SOURCE_DATE_EPOCH" --numeric-owner --owner=0 --group=0 --mode=go=u-w "$@"; }
