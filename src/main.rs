//! Arguments in, exit code out.

#![forbid(unsafe_code)]

/// With many connections, the C library's allocator takes an eighth of the CPU.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    edgegate::main()
}
