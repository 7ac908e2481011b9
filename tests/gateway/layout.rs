//! The rules for the source that `docs/architecture.md` promises.

use std::fs;
use std::path::Path;

/// A module may import only those that follow it.
const ORDER: &str = "cli app takeover doctor relay admin kubelet reach exchange sim https publish tunnel pki auth watches pods \
                     nodes kube net telemetry config wire";

/// The source of a file or a folder under `src`, without its tests.
fn source_of(path: impl AsRef<Path>) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(path);
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| source_of(entry.unwrap().path())).collect();
    }
    let text = if path.ends_with("tests.rs") { String::new() } else { fs::read_to_string(path).unwrap() };
    text.split("#[cfg(test)]\nmod tests").next().unwrap().to_owned()
}

#[test]
fn imports_point_one_way() {
    let modules: Vec<_> = ORDER.split(' ').collect();
    for (position, module) in modules.iter().enumerate() {
        let source = source_of(module);
        assert!(*module == "wire" || source.contains("crate::"), "no import of {module} was read");
        for above in &modules[..position] {
            let imports = |end| source.contains(&format!("crate::{above}{end}"));
            assert!(!imports("::") && !imports(";"), "{module} imports {above}");
        }
    }
}

#[test]
fn decisions_wait_for_nothing() {
    assert!(source_of("relay").contains(".await"));
    for pure in ["relay/capture", "doctor/causes", "publish/decide.rs", "takeover/survey.rs", "wire"] {
        assert!(!source_of(pure).contains(".await"), "{pure} waits for something");
    }
}

#[test]
fn each_public_type_and_function_says_what_it_is() {
    let source = source_of("");
    let lines: Vec<_> = source.lines().map(str::trim).collect();
    let is_item = |line: &str| {
        let rest = line.strip_prefix("pub ").or(line.strip_prefix("pub(crate) ")).unwrap_or_default();
        ["fn ", "async fn ", "const fn ", "struct ", "enum ", "trait ", "type "]
            .iter()
            .any(|kind| rest.starts_with(kind))
    };
    let items: Vec<_> = (0..lines.len()).filter(|index| is_item(lines[*index])).collect();
    assert!(items.len() > 100);
    let is_documented = |index: usize| {
        let mut above =
            lines[..index].iter().rev().take_while(|line| !line.is_empty() && !line.ends_with(['{', '}', ';']));
        above.any(|line| line.starts_with("///"))
    };
    let bare: Vec<_> = items.into_iter().filter(|index| !is_documented(*index)).map(|index| lines[index]).collect();
    assert!(bare.is_empty(), "these have no doc comment: {bare:#?}");
}
