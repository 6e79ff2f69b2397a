//! The manual agrees with the binary, and its links lead somewhere.
//!
//! `UPDATE_DOCS=1` rewrites the parts that are generated.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::Value;

use super::repository;
use crate::support::guard::{self, Output};

const COMMANDS_HEADER: &str = "\
# Commands

<!-- Written by tests/suite/shipping/manual.rs. Change the help text, and run it with UPDATE_DOCS=1. -->

This page holds the `--help` of every command. [The command line](cli.md) describes what they have in common.
";

#[test]
fn the_page_of_commands_is_their_help() {
    let mut page = format!("{COMMANDS_HEADER}\n```text\n{}\n```\n", help(&[]));
    for command in commands() {
        let text = help(&[command.as_str()]);
        page.push_str(&format!("\n## {command}\n\n```text\n{text}\n```\n"));
    }
    assert_current("docs/reference/commands.md", &page);
}

#[test]
fn the_table_of_presets_is_what_explain_prints() {
    let printed = guard::run(&["explain", "--presets"]).success().stdout;
    let presets: Vec<Value> = serde_saphyr::from_str(&printed).unwrap();
    let mut table = String::from("| Preset | Its rules |\n|---|---|\n");
    for preset in &presets {
        let name = |item: &Value| format!("`{}`", item["name"].as_str().unwrap());
        let rules = preset["rules"].as_array().unwrap().iter().map(name).join(", ");
        table.push_str(&format!("| {} | {rules} |\n", name(preset)));
    }

    let begin = "<!-- BEGIN presets: written by tests/suite/shipping/manual.rs -->\n";
    let end = "<!-- END presets -->";
    let page = read("docs/reference/rules.md");
    let (before, rest) = page.split_once(begin).unwrap();
    let (_, after) = rest.split_once(end).unwrap();
    assert_current("docs/reference/rules.md", &format!("{before}{begin}\n{table}\n{end}{after}"));
}

/// The schema lacks most defaults and descriptions, so this page is checked and not generated.
#[test]
fn every_config_key_is_in_the_manual() {
    let schema: Value = serde_json::from_str(&read("docs/config.schema.json")).unwrap();
    assert_all_named("docs/reference/configuration.md", &config_keys(&schema, &schema, ""));
}

/// A running guard exports only the gauges that it has a value for, so this reads the source.
#[test]
fn every_metric_is_in_the_manual() {
    let mut names = Vec::new();
    for file in ["src/admin/gauges.rs", "src/telemetry/metrics.rs"] {
        let source: String = read(file).split_whitespace().collect();
        for call in ["gauge(\"", "single(\"", "counters(\"", "opts(\""] {
            let arguments = source.split(call).skip(1);
            names.extend(arguments.map(|rest| rest.split('"').next().unwrap().to_owned()));
        }
    }
    let alerts = read("charts/webhook-guard/files/alerts.yaml");
    let recorded = alerts.lines().filter_map(|line| line.trim().strip_prefix("- record: "));
    names.extend(recorded.map(String::from));
    assert_all_named("docs/reference/metrics.md", &names);
}

#[test]
fn every_code_of_a_finding_is_in_the_manual() {
    let refusal = guard::run(&["doctor", "--ignore", "no-such-code"]).failure(&["choose from "]);
    let (_, rest) = refusal.stderr.split_once("choose from ").unwrap();
    let list = rest.split("\n\n").next().unwrap();
    let codes: Vec<String> = list.split(',').map(|code| code.trim().to_owned()).collect();
    assert_all_named("docs/reference/findings.md", &codes);
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    let mut count = 0;
    for page in markdown_files() {
        let text = prose(&page);
        for rest in text.split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            if link.contains("://") || link.starts_with("mailto:") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || (!anchor.is_empty() && !anchors(&target).contains(anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
            count += 1;
        }
    }
    assert!(count > 100, "the check found only {count} links");
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn every_command_line_uses_a_command_and_flags_that_exist() {
    let mut helps = BTreeMap::new();
    for command in commands() {
        let text = help(&[command.as_str()]);
        helps.insert(command, text);
    }
    for flag in ["--help", "--version"] {
        helps.insert(flag.to_owned(), String::new());
    }

    let mut wrong = Vec::new();
    let mut count = 0;
    for page in markdown_files() {
        for words in command_lines(&std::fs::read_to_string(&page).unwrap()) {
            let is_known = helps.get(&words[0]).is_some_and(|text| {
                let mut flags = words[1..].iter().filter(|word| word.starts_with('-'));
                flags.all(|flag| flag == "-" || lists_flag(text, flag))
            });
            if !is_known {
                wrong.push(format!("{}: webhook-guard {}", page.display(), words.join(" ")));
            }
            count += 1;
        }
    }
    assert!(count > 50, "the check found only {count} command lines");
    assert!(wrong.is_empty(), "--help does not list what these use:\n{}", wrong.join("\n"));
}

fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

#[track_caller]
fn assert_current(path: &str, expected: &str) {
    if read(path) != expected && std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(repository(path), expected).unwrap();
    }
    assert!(read(path) == expected, "{path} is out of date; run this test with UPDATE_DOCS=1");
}

/// Each name must be on the page as code. A metric may have its labels after it.
#[track_caller]
fn assert_all_named(path: &str, names: &[String]) {
    assert!(names.len() > 20, "the check found only {names:?}");
    let page = read(path);
    let is_named =
        |name: &str| page.contains(&format!("`{name}`")) || page.contains(&format!("`{name}{{"));
    let missing: Vec<&String> = names.iter().filter(|name| !is_named(name)).collect();
    assert!(missing.is_empty(), "{path} does not name {missing:?}");
}

/// With no environment, since the help shows some variables' values and wraps to `COLUMNS`.
fn help(args: &[&str]) -> String {
    let mut command = guard::command();
    command.env_clear().args(args).arg("--help");
    Output::of(&mut command).success().stdout.lines().map(str::trim_end).join("\n")
}

fn commands() -> Vec<String> {
    let text = help(&[]);
    let list = text.lines().skip_while(|line| *line != "Commands:").skip(1);
    list.take_while(|line| !line.is_empty())
        // A long summary goes on in a line that is indented further.
        .filter(|line| !line.starts_with("   "))
        .map(|line| line.split_whitespace().next().unwrap().to_owned())
        .filter(|command| command != "help")
        .collect()
}

fn lists_flag(help: &str, flag: &str) -> bool {
    let name = flag.split('=').next().unwrap();
    let options = help.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
    options.flat_map(|line| line.split([' ', ',']).take(3)).any(|word| word == name)
}

/// The full name of each key at or below `node`, such as `routes[].backend.url`.
fn config_keys(schema: &Value, node: &Value, path: &str) -> Vec<String> {
    // These have the form of a rule, or of `critical`, which the manual gives once.
    let repeated =
        ["critical.rules", "critical.except", "overrides[].match", "cluster.protect[].critical"];
    if repeated.contains(&path) {
        return vec![path.to_owned()];
    }
    if let Some(reference) = node["$ref"].as_str() {
        return config_keys(schema, schema.pointer(&reference[1..]).unwrap(), path);
    }
    if let Some(choices) = node.get("allOf").or(node.get("anyOf")) {
        return config_keys(schema, &choices[0], path);
    }
    if let Some(items) = node.get("items") {
        return config_keys(schema, items, &format!("{path}[]"));
    }
    let Some(properties) = node["properties"].as_object() else {
        return vec![path.trim_end_matches("[]").to_owned()];
    };
    let mut keys = Vec::new();
    for (name, child) in properties {
        keys.extend(config_keys(schema, child, format!("{path}.{name}").trim_start_matches('.')));
    }
    keys
}

/// All but those in hidden folders and in build output.
fn markdown_files() -> Vec<PathBuf> {
    let is_ours = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_str().unwrap_or_default();
        let is_hidden = name.starts_with('.') && name != ".github";
        entry.depth() == 0 || !(is_hidden || name == "target" || name == "dist")
    };
    let entries = walkdir::WalkDir::new(repository("")).into_iter().filter_entry(is_ours);
    let paths = entries.map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// The page without its fenced blocks.
fn prose(page: &Path) -> String {
    std::fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchors that GitHub makes of the page's headings. A repeated heading gets a number.
fn anchors(page: &Path) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    for heading in prose(page).lines().filter(|line| line.starts_with('#')) {
        let mut plain = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        plain.retain(|letter| letter.is_alphanumeric() || letter == '-' || letter == '_');
        let mut anchor = plain.clone();
        let mut repeats = 0;
        while !anchors.insert(anchor) {
            repeats += 1;
            anchor = format!("{plain}-{repeats}");
        }
    }
    anchors
}

/// The arguments of each call of the binary in the page's `sh` blocks.
fn command_lines(page: &str) -> Vec<Vec<String>> {
    let mut calls = Vec::new();
    for block in page.split("```sh\n").skip(1) {
        let script = block.split("```").next().unwrap().replace("\\\n", " ");
        let lines = script.lines().map(|line| line.split('#').next().unwrap());
        let parts = lines.flat_map(|line| line.split(['|', '&', ';', '(', ')', '>']));
        for part in parts {
            // What follows ` -- ` is the command that `kubectl exec` runs.
            let command = part.rsplit(" -- ").next().unwrap().trim();
            let command = command.strip_prefix("kubectl ").unwrap_or(command);
            if let Some(arguments) = command.strip_prefix("webhook-guard ") {
                calls.push(arguments.split_whitespace().map(String::from).collect());
            }
        }
    }
    calls
}
