//! Paths: the edge gets one in the same tree, with nothing that it could resolve further.

#![no_main]

use edgegate::internals::{OptionalRoutes, Route};

libfuzzer_sys::fuzz_target!(|path: &str| {
    if let Ok(route) = Route::parse(&http::Method::GET, path, OptionalRoutes { logs: true, configz: true }) {
        let edge_path = route.edge_path();
        assert_eq!(edge_path.split('/').nth(1), path.split('/').nth(1));
        assert!(!edge_path.contains("//") && !edge_path.contains(char::is_control));
        assert!(edge_path.split('/').all(|segment| segment != "." && segment != ".."));
    }
});
