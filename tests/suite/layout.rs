//! Each module uses only those that `lib.rs` declares above it.

use std::path::Path;

use crate::shipping::repository;

#[test]
fn no_module_uses_one_below_it_and_the_controller_does_not_use_the_proxy() {
    let lib = std::fs::read_to_string(repository("src/lib.rs")).unwrap();
    let declared = lib.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
    let (modules, source): (Vec<_>, _) = (declared.collect(), repository("src"));
    let mut uses = 0;
    for entry in walkdir::WalkDir::new(&source).into_iter().map(Result::unwrap) {
        let path = entry.path().strip_prefix(&source).unwrap().with_extension("");
        let Some(at) = modules.iter().position(|module| path.starts_with(module)) else { continue };
        if !entry.file_type().is_file() || path.iter().any(|part| part == Path::new("tests")) {
            continue;
        }
        let text = std::fs::read_to_string(entry.path()).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for rest in code.split("crate::").skip(1) {
            let used = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let is_forbidden = (modules[at], used) == ("controller", "proxy");
            assert!(modules[..=at].contains(&used) && !is_forbidden, "{path:?} uses {used:?}");
            uses += 1;
        }
    }
    assert!(uses > 100, "the check found only {uses} uses");
}
