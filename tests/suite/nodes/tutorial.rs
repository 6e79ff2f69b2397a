//! docs/tutorial.md, command by command.

use std::path::Path;
use std::process::Command;

use super::lab::{repository, scenario};
use crate::support::flowed;
use crate::support::guard::{BINARY, Output};

/// The fenced blocks from the second step on. The first makes a cluster, which the lab stands in for.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    let (_, steps) = page.split_once("\n## 2.").unwrap();
    steps.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

/// Whether `printed` has each part of `shown` in turn.
fn is_as_shown(printed: &str, shown: &str) -> bool {
    let printed = flowed(printed);
    let mut parts = shown.split(['…', '\n']).map(flowed);
    parts.try_fold(printed.as_str(), |rest, part| Some(rest.split_once(&part)?.1)).is_some()
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn each_command_does_what_the_tutorial_says() {
    scenario(|lab| {
        lab.install_cni();
        let programs = Path::new(BINARY).parent().unwrap().display();
        let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
        // A reader has one shell, and so keeps this variable from one block to the next.
        let variables = lab.write("variables", "");
        let run = |commands: &str| {
            let script = format!(". {variables}\n{commands}echo \"work=$work\" >{variables}");
            let mut shell = Command::new("bash");
            shell.args(["-e", "-o", "pipefail", "-c", &script]);
            Output::of(shell.current_dir(repository("")).env("PATH", &path))
        };
        let page = std::fs::read_to_string(repository("docs/tutorial.md")).unwrap();
        let blocks = blocks(&page);
        assert!(blocks.len() > 15);
        for (index, (_, commands)) in
            blocks.iter().enumerate().filter(|(_, (kind, _))| *kind == "sh")
        {
            let Some(("text", shown)) = blocks.get(index + 1) else {
                lab.note(&format!("{commands}{}", run(commands).success().stdout));
                continue;
            };
            // A reader takes a moment between commands, and tries again.
            let mut last = String::new();
            lab.wait(commands, || {
                let Output { stdout, stderr, .. } = run(commands);
                let printed = stderr + &stdout;
                if printed != last {
                    lab.note(&printed);
                }
                last = printed;
                is_as_shown(&last, shown)
            });
        }
        assert_eq!(lab.configurations().len(), 1);
    });
}
