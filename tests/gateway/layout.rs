//! The import order that `docs/architecture.md` promises.

use std::fs;
use std::path::Path;

/// A module may import only those that follow it.
const ORDER: &str = "cli app doctor relay admin kubelet sim https tunnel pki auth nodes kube net telemetry config wire";

fn source_of(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| source_of(&entry.unwrap().path())).collect();
    }
    let text = if path.ends_with("tests.rs") { String::new() } else { fs::read_to_string(path).unwrap() };
    text.split("#[cfg(test)]\nmod tests").next().unwrap().to_owned()
}

#[test]
fn imports_point_one_way() {
    let modules: Vec<_> = ORDER.split(' ').collect();
    for (position, module) in modules.iter().enumerate() {
        let source = source_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module));
        assert!(*module == "wire" || source.contains("crate::"), "no import of {module} was read");
        for above in &modules[..position] {
            let imports = |end| source.contains(&format!("crate::{above}{end}"));
            assert!(!imports("::") && !imports(";"), "{module} imports {above}");
        }
    }
}
