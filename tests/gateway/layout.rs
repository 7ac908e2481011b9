//! The rules for the source that `docs/architecture.md` and `src/lib.rs` promise.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A module may import only those that follow it.
const ORDER: &str = "cli daemon app takeover doctor relay admin kubelet reach exchange sim https publish tunnel pki auth status tls watches pods \
                     nodes kube net local telemetry config wire";

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// The source of a file or a folder under `src`, without its tests.
fn source_of(path: impl AsRef<Path>) -> String {
    let path = src().join(path);
    if path.is_dir() {
        return entries(&path).map(source_of).collect();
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

/// The names that follow `prefix` in the paths of `source`, as in `PREFIX::name` and `PREFIX::{one, two::more}`.
fn names_after(prefix: &str, source: &str) -> BTreeSet<String> {
    let word = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let paths = source.match_indices(prefix).filter(|(at, _)| !source[..*at].ends_with("::"));
    let names = paths.flat_map(|(at, _)| match source[at + prefix.len()..].strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').map(word).collect(),
        None => vec![word(&source[at + prefix.len()..])],
    });
    names.collect()
}

/// Each file and subfolder of `folder`, with those beside it that it imports, directly or through `mod.rs`.
fn imports_inside(folder: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let parts: Vec<_> = entries(folder).filter(|path| !["mod", "tests"].contains(&&*stem(path))).collect();
    let head = source_of(if folder.with_extension("rs").exists() {
        folder.with_extension("rs")
    } else {
        folder.join("mod.rs")
    });
    let exports = |part: &str| names_after(&format!("use {part}::"), &head.replace("use self::", "use "));
    let exported: Vec<_> = parts.iter().map(|part| (stem(part), exports(&stem(part)))).collect();
    let absolute = format!("crate::{}::", folder.strip_prefix(src()).unwrap().to_str().unwrap().replace('/', "::"));
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for part in &parts {
        let near = if part.is_dir() { part.join("mod.rs") } else { part.clone() };
        let mut names = names_after(&absolute, &source_of(part));
        names.extend(near.exists().then(|| names_after("super::", &source_of(near))).into_iter().flatten());
        let used = exported.iter().filter(|(other, items)| names.contains(other) || !names.is_disjoint(items));
        imports
            .entry(stem(part))
            .or_default()
            .extend(used.map(|(other, _)| other.clone()).filter(|it| *it != stem(part)));
    }
    imports
}

/// Returns the parts that are in a circle, or that import one.
fn circles(mut imports: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    while let Some(leaf) = imports.keys().find(|part| imports[*part].iter().all(|it| !imports.contains_key(it))) {
        imports.remove(&leaf.clone());
    }
    imports.into_keys().collect()
}

#[test]
fn imports_inside_a_folder_point_one_way() {
    let mut tunnel = imports_inside(&src().join("tunnel"));
    assert!(tunnel["registry"].contains("session") && tunnel["router"].contains("waiters"));
    tunnel.get_mut("session").unwrap().insert("registry".into());
    assert!(circles(tunnel).contains(&"session".into()), "a circle would not be seen");

    let mut folders: Vec<_> = entries(&src()).collect();
    while let Some(folder) = folders.pop() {
        if folder.is_dir() {
            assert_eq!(circles(imports_inside(&folder)), [""; 0], "in {}", folder.display());
            folders.extend(entries(&folder));
        }
    }
}

#[test]
fn only_the_list_of_modules_knows_of_platforms() {
    let list = source_of("lib.rs");
    let is_for_linux = |module: &&str| list.contains(&format!("#[cfg(target_os = \"linux\")]\nmod {module};"));
    let (for_linux, shared): (Vec<_>, Vec<_>) = ORDER.split(' ').partition(is_for_linux);
    assert!(for_linux.contains(&"net") && source_of("net").contains("rustix::"));
    for module in &shared {
        let imports = for_linux.iter().filter(|it| **it != "daemon").map(|it| format!("crate::{it}::"));
        for word in imports.chain(["rustix::", "nix::", "socket2::", "std::os::"].map(String::from)) {
            // Of rustix, only the names of errors exist everywhere.
            assert!(!source_of(module).replace("rustix::io::Errno", "").contains(&word), "{module} uses {word}");
        }
    }
    for module in ORDER.split(' ') {
        assert!(
            ["target_os", "cfg(unix", "cfg(windows"].iter().all(|word| !source_of(module).contains(word)),
            "{module}"
        );
    }
}

#[test]
fn decisions_wait_for_nothing() {
    assert!(source_of("relay").contains(".await"));
    for pure in [
        "relay/capture",
        "doctor/causes",
        "publish/endpoint.rs",
        "nodes/holding",
        "relay/balance.rs",
        "takeover/survey.rs",
        "wire",
    ] {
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
