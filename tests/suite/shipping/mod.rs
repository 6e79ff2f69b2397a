//! The chart, the alerts and the dashboard.

mod alerts;
pub mod chart;
mod incidents;
mod installed;
mod manual;
mod pod_socket;
pub mod prometheus;

use std::process::Command;

pub fn repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// What the program prints, or what it says when it fails.
#[track_caller]
pub fn attempt(program: &str, args: &[&str]) -> Result<String, String> {
    let output = Command::new(program).args(args).output();
    let output = output.unwrap_or_else(|error| {
        panic!("cannot run {program}: {error}; `make test` obtains or names it")
    });
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(stdout) } else { Err(stdout + &stderr) }
}

#[track_caller]
pub fn run(program: &str, args: &[&str]) -> String {
    match attempt(program, args) {
        Ok(stdout) => stdout,
        Err(said) => panic!("{program} {} failed:\n{said}", args.join(" ")),
    }
}

/// The documents in one of the repository's files.
pub fn read_yaml(path: &str) -> Vec<serde_json::Value> {
    serde_saphyr::from_multiple(&std::fs::read_to_string(repository(path)).unwrap()).unwrap()
}
