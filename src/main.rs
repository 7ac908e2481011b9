//! Arguments in, exit code out.

#![forbid(unsafe_code)]

/// With many connections, the C library's allocator takes an eighth of the CPU.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// This is here and not in the library, so that a new commit does not compile the library again.
const VERSION: &str = git_version::git_version!(
    args = ["--always", "--abbrev=12", "--dirty", "--exclude=*"],
    prefix = concat!(env!("CARGO_PKG_VERSION"), " (commit "),
    suffix = ")",
    fallback = env!("CARGO_PKG_VERSION"),
);

fn main() -> std::process::ExitCode {
    edgegate::main(VERSION)
}
