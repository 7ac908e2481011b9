//! Paths: edged gets one in the same tree, with nothing that it could resolve further. Another port gets the
//! path behind its number.

#![no_main]

use edgegate::internals::{OptionalRoutes, Route};

/// The fuzzer does not guess a route's name, and without one no assertion here is reached.
const STARTS: [&str; 13] = [
    "",
    "/logs/",
    "/containerLogs/",
    "/exec/",
    "/attach/",
    "/portForward/",
    "/reach/ports/",
    "/reach/pods/",
    "/relay/ports/",
    "/relay/pods/",
    "/metrics",
    "/healthz",
    "/runningpods",
];

libfuzzer_sys::fuzz_target!(|input: (u8, &str)| {
    let path = [STARTS[usize::from(input.0) % STARTS.len()], input.1].concat();
    let Ok(route) = Route::parse(&http::Method::GET, &path, OptionalRoutes { logs: true, configz: true }) else {
        return;
    };
    if let Some(edge_path) = route.edge_path() {
        assert_eq!(edge_path.split('/').nth(1), path.split('/').nth(1));
        assert!(!edge_path.contains("//") && !edge_path.contains(char::is_control));
        assert!(edge_path.split('/').all(|segment| segment != "." && segment != ".."));
    } else if let Route::Reach(_, below) = route {
        assert!(path.starts_with("/reach/") && below.starts_with('/') && (below == "/" || path.ends_with(&below)));
    }
});
