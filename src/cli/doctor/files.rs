//! The files behind `-f`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::cli::output::read_input;

/// Each file's name, and its bytes or why it has none. One is in memory at a time.
pub fn read(paths: &[PathBuf]) -> impl Iterator<Item = (String, Result<Vec<u8>, String>)> {
    let mut found = Vec::new();
    for path in paths {
        let before = found.len();
        walk(path, &mut BTreeSet::new(), &mut found);
        if found.len() == before {
            found.push((path.clone(), Some("it holds no .yaml, .yml or .json file".into())));
        }
    }
    found.into_iter().map(|(path, trouble)| {
        let name = if path == Path::new("-") {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        (name, trouble.map_or_else(|| read_input(&path), Err))
    })
}

/// Follows links, but enters no folder twice.
fn walk(path: &Path, entered: &mut BTreeSet<PathBuf>, found: &mut Vec<(PathBuf, Option<String>)>) {
    if path == Path::new("-") || !path.is_dir() {
        return found.push((path.to_owned(), None));
    }
    if !entered.insert(path.canonicalize().unwrap_or_else(|_| path.to_owned())) {
        return;
    }
    let listed = std::fs::read_dir(path).and_then(|entries| {
        entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<BTreeSet<_>>>()
    });
    let children = listed.unwrap_or_else(|error| {
        found.push((path.to_owned(), Some(format!("{error}; check its permissions"))));
        BTreeSet::new()
    });
    for child in children {
        let name = child.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_manifest = [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end));
        if !name.starts_with('.') && (is_manifest || child.is_dir()) {
            walk(&child, entered, found);
        }
    }
}
