//! What each release offered and stored, which every later one must go on offering and opening.
//!
//! Each folder here is one release, and is never edited. CONTRIBUTING.md says how to add one.

mod interface;
mod record;
mod stored;

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::shipping::repository;

/// What was renamed on purpose, with an upgrade step in the changelog.
const RENAMED: [(&str, &str); 2] = [
    ("webhook_guard_endpoint_healthy endpoint", "webhook_guard_endpoint_healthy address"),
    ("webhook_guard_endpoint_healthy pod", "webhook_guard_endpoint_healthy webhook_pod"),
];

fn releases() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(repository("tests/suite/released")).unwrap();
    let folders: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    folders
}

/// Under `CAPTURE=NAME`, saves a file of that release.
fn capture(file: &str, contents: &str) {
    if let Ok(release) = std::env::var("CAPTURE") {
        let path = repository(&format!("tests/suite/released/{release}/{file}"));
        std::fs::write(path, contents).unwrap();
    }
}

/// Fails if a line of any release's `file` is no longer among `offered`. New lines are no break.
#[track_caller]
fn assert_still_offers(file: &str, offered: &BTreeSet<String>) {
    capture(file, &offered.iter().map(|line| format!("{line}\n")).collect::<String>());
    for release in releases() {
        let released = std::fs::read_to_string(release.join(file)).unwrap();
        let is_offered = |line: &str| {
            offered.contains(line)
                || RENAMED.iter().any(|(old, new)| line == *old && offered.contains(*new))
        };
        let lost: Vec<_> = released.lines().filter(|line| !is_offered(line)).collect();
        assert!(!released.is_empty() && lost.is_empty(), "lost since {release:?}: {lost:#?}");
    }
}
