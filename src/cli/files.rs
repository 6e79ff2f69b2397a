//! The files behind `-f`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::output::read_input;
use crate::model::{Gap, Unchecked};

/// Each file's name, and its bytes or why it has none. One is in memory at a time.
pub fn read(paths: &[PathBuf]) -> impl Iterator<Item = (String, Result<Vec<u8>, String>)> {
    paths.iter().flat_map(|path| list(path)).map(|(path, error)| {
        let name = if path == Path::new("-") {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        (name, error.map_or_else(|| read_input(&path), Err))
    })
}

/// Each file, or what kept a folder from being listed. Follows links, but enters no folder twice.
fn list(root: &Path) -> Vec<(PathBuf, Option<String>)> {
    if root == Path::new("-") || !root.is_dir() {
        return vec![(root.to_owned(), None)];
    }
    let mut entered = BTreeSet::new();
    let is_wanted = |entry: &DirEntry| {
        if entry.file_type().is_dir() {
            (entry.depth() == 0 || !name(entry.path()).starts_with('.'))
                && entered.insert(entry.path().canonicalize().ok())
        } else {
            is_manifest(entry.path())
        }
    };
    let mut found = Vec::new();
    for entry in WalkDir::new(root)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_wanted)
    {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => found.push((entry.into_path(), None)),
            // A loop of links can be ignored, and so can a broken link to a file that would not
            // have been read.
            Err(error) => {
                let lost = error
                    .path()
                    .filter(|path| path.is_dir() || is_manifest(path))
                    .zip(error.io_error());
                found.extend(lost.map(|(path, why)| {
                    (path.into(), Some(format!("{why}; check the path and its permissions")))
                }));
            }
        }
    }
    if found.is_empty() {
        found.push((root.to_owned(), Some("it holds no .yaml, .yml or .json file".into())));
    }
    found
}

fn is_manifest(path: &Path) -> bool {
    let name = name(path);
    !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end))
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Fails with each flaw of the files.
pub fn require_readable(gaps: &[Unchecked]) -> Result<(), String> {
    let unread = gaps.iter().filter(|gap| gap.reason == Gap::Unreadable);
    let lines = Vec::from_iter(unread.map(|gap| format!("{}: {}", gap.what, gap.why)));
    if lines.is_empty() { Ok(()) } else { Err(lines.join("\n")) }
}
