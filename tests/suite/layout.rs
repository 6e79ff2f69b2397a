//! Each module uses only those that `lib.rs` declares above it, and no files import each other.
//!
//! The second check leaves out test modules, and a child's use of what its parent's own file defines.
//! It follows paths, so it does not see a call of a method that another file implements.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::Peekable;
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

#[test]
fn no_files_import_each_other() {
    let source = repository("src");
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(&source).into_iter().map(Result::unwrap) {
        let path = entry.path().strip_prefix(&source).unwrap().to_str().unwrap().replace('\\', "/");
        if path.ends_with(".rs") && path != "main.rs" {
            files.push((path, std::fs::read_to_string(entry.path()).unwrap()));
        }
    }
    let imports = Crate::parse(&files).imports();
    let count: usize = imports.values().map(BTreeMap::len).sum();
    assert!(count > 1000, "the check found only {count} imports");
    let circles = circles(&imports);
    assert!(
        circles.is_empty(),
        "these files import each other; move what they share to a file that both can import:\n{}",
        circles.join("\n")
    );
}

#[test]
fn a_circle_is_followed_through_re_exports_and_inline_paths() {
    let found = circles_among(&[
        ("lib.rs", "mod a; mod b; mod c;"),
        ("a.rs", "use crate::b::{self, Renamed as B}; pub struct A(B);"),
        ("b/mod.rs", "mod inner; pub use self::inner::Inner as Renamed;"),
        ("b/inner.rs", "use crate::c; pub struct Inner; fn f<'a>(_: char) { c::run('\"') }"),
        ("c.rs", "pub fn run(_: char) -> Option<super::a::A> { None }"),
    ]);
    assert_eq!(
        found,
        ["a.rs uses Inner of b/inner.rs, which uses run of c.rs, which uses A of a.rs"]
    );
}

#[test]
fn tests_comments_strings_and_the_items_of_a_parent_make_no_circle() {
    let b = r##"
        use super::Shared; // crate::a::A
        const TEXTS: [&str; 2] = ["\" crate::a::A", r#"" crate::a::A"#];
        #[cfg(test)]
        mod tests { use crate::a::A; }
    "##;
    let mut files = vec![
        ("lib.rs", "mod a; mod b; struct Shared(a::A);"),
        ("a.rs", "use crate::b::TEXTS; pub struct A;"),
        ("b.rs", b),
    ];
    assert_eq!(circles_among(&files), [""; 0]);

    // A grandparent is a file like any other.
    files.extend([("c.rs", "mod d;"), ("c/d.rs", "use crate::Shared; fn run() {}")]);
    files[1].1 = "use crate::c::d::run; pub struct A;";
    assert_eq!(circles_among(&files).len(), 1);
}

fn circles_among(files: &[(&str, &str)]) -> Vec<String> {
    let files =
        Vec::from_iter(files.iter().map(|(path, text)| (path.to_string(), text.to_string())));
    circles(&Crate::parse(&files).imports())
}

/// The segments of a path such as `crate::model::Key`.
type Segments<'a> = Vec<&'a str>;

/// By file: each other file that it imports from, and one item that it takes from there.
type Imports<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a str>>;

/// The modules, by their paths from the crate's root.
struct Crate<'a>(BTreeMap<Segments<'a>, Module<'a>>);

#[derive(Default)]
struct Module<'a> {
    file: &'a str,
    /// The names that `use` statements bring in, each with its path.
    names: Vec<(&'a str, Segments<'a>)>,
    /// Every path that it depends on. A re-export that the file itself does not use is none.
    paths: Vec<Segments<'a>>,
}

impl<'a> Crate<'a> {
    /// Takes each file's path under `src`, and its text.
    fn parse(files: &'a [(String, String)]) -> Self {
        let mut modules = BTreeMap::new();
        for (file, text) in files {
            let mut path = Vec::from_iter(file.trim_end_matches(".rs").split('/'));
            path.pop_if(|last| ["mod", "lib"].contains(last));
            if !path.contains(&"tests") {
                modules.insert(path, Module::parse(file, text));
            }
        }
        Self(modules)
    }

    fn imports(&self) -> Imports<'a> {
        let mut imports = Imports::new();
        for (at, module) in &self.0 {
            let parent = &at[..at.len().saturating_sub(1)];
            for (owner, item) in module.paths.iter().filter_map(|path| self.resolve(at, path)) {
                if owner != *at && owner != parent {
                    let of_file = imports.entry(module.file).or_default();
                    of_file.entry(self.0[&owner].file).or_insert(item);
                }
            }
        }
        imports
    }

    /// The module that defines what `path` names in the module `from`, and the item's name there.
    /// `None` where the path names a module.
    fn resolve(&self, from: &[&'a str], path: &[&'a str]) -> Option<(Segments<'a>, &'a str)> {
        let (&first, rest) = path.split_first()?;
        let child = [from, &[first]].concat();
        let imported = self.0.get(from)?.names.iter().find(|(name, _)| *name == first);
        match (first, imported) {
            ("crate", _) => self.resolve(&[], rest),
            ("super", _) => self.resolve(from.split_last()?.1, rest),
            ("self", _) => self.resolve(from, rest),
            // A module and a function that it exports may share a name.
            (_, None) if self.0.contains_key(&child) => self.resolve(&child, rest),
            _ if self.0.contains_key(&child) && !rest.is_empty() => self.resolve(&child, rest),
            (_, Some((_, origin))) if origin[0] != first || self.0.contains_key(&child) => {
                self.resolve(from, &[origin, rest].concat())
            }
            // A path into another crate ends here too, and so imports no file.
            _ => Some((from.to_vec(), first)),
        }
    }
}

impl<'a> Module<'a> {
    fn parse(file: &'a str, text: &'a str) -> Self {
        let mut tokens = tokens(text);
        let test_module = ["#", "[", "cfg", "(", "test", ")", "]", "mod", "tests", "{"];
        if let Some(at) = tokens.windows(test_module.len()).position(|next| next == test_module) {
            tokens.truncate(at);
        }
        let mut module = Self { file, ..Self::default() };
        let mut re_exports = Vec::new();
        let mut words = BTreeSet::new();
        let mut previous = "";
        let mut tokens = tokens.into_iter().peekable();
        while let Some(token) = tokens.next() {
            if token == "use" && tokens.peek() != Some(&"<") {
                let names = use_tree(&mut tokens, Vec::new());
                // `)` ends `pub(super)` and its like.
                if ["pub", ")"].contains(&previous) {
                    re_exports.extend(names.clone());
                } else {
                    module.paths.extend(names.iter().map(|(_, path)| path.clone()));
                }
                module.names.extend(names);
            } else {
                let mut path = vec![token];
                while tokens.next_if_eq(&"::").is_some() {
                    path.extend(tokens.next());
                }
                if path.len() > 1 {
                    module.paths.push(path);
                }
                words.insert(token);
            }
            previous = token;
        }
        re_exports.retain(|(name, _)| words.contains(name));
        module.paths.extend(re_exports.into_iter().map(|(_, path)| path));
        module
    }
}

/// Reads a tree such as `a::{self, b::C as D}`. Returns each name that it brings in, with its path.
fn use_tree<'a>(
    tokens: &mut Peekable<impl Iterator<Item = &'a str>>,
    mut path: Segments<'a>,
) -> Vec<(&'a str, Segments<'a>)> {
    while let Some(token) = tokens.next_if(|token| ![",", "}", ";"].contains(token)) {
        match token {
            "{" => {
                let mut names = Vec::new();
                while tokens.next_if_eq(&"}").is_none() {
                    names.extend(use_tree(tokens, path.clone()));
                    tokens.next_if_eq(&",");
                }
                return names;
            }
            "as" => return vec![(tokens.next().unwrap(), path)],
            "::" => {}
            "self" if !path.is_empty() => {}
            segment => path.push(segment),
        }
    }
    vec![(path[path.len() - 1], path)]
}

/// Words, `::` and single marks, without comments, strings and characters.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let length = if let Some(length) = comment_or_literal(text) {
            length
        } else {
            let length = if text.starts_with("::") { 2 } else { word.max(first.len_utf8()) };
            if !first.is_whitespace() {
                tokens.push(&text[..length]);
            }
            length
        };
        text = &text[length..];
    }
    tokens
}

/// The length of the comment, string or character with which `text` starts, if it does.
fn comment_or_literal(text: &str) -> Option<usize> {
    let through = |from: usize, end: &str| Some(from + text[from..].find(end)? + end.len());
    if text.starts_with("//") {
        return through(0, "\n").or(Some(text.len()));
    }
    if text.starts_with("/*") {
        return through(2, "*/");
    }
    if let Some(raw) = text.strip_prefix("r").or(text.strip_prefix("br")) {
        let hashes = &raw[..raw.len() - raw.trim_start_matches('#').len()];
        let body = raw[hashes.len()..].strip_prefix('"')?;
        return through(text.len() - body.len(), &format!("\"{hashes}"));
    }
    let mut chars = text.char_indices();
    let (_, quote) = chars.next()?;
    let is_character =
        quote == '\'' && (text[1..].starts_with('\\') || text.chars().nth(2) == Some('\''));
    if quote != '"' && !is_character {
        return None;
    }
    while let Some((at, c)) = chars.next() {
        if c == '\\' {
            chars.next();
        } else if c == quote {
            return Some(at + 1);
        }
    }
    None
}

/// The shortest circle through each file that is on one, but for the files of a circle listed already.
fn circles(imports: &Imports<'_>) -> Vec<String> {
    let mut listed = BTreeSet::new();
    let mut circles = Vec::new();
    for start in imports.keys() {
        if !listed.contains(start)
            && let Some(files) = shortest_circle(imports, start)
        {
            let step = |pair: &[&str]| format!("uses {} of {}", imports[pair[0]][pair[1]], pair[1]);
            let steps = Vec::from_iter(files.windows(2).map(step));
            circles.push(format!("{start} {}", steps.join(", which ")));
            listed.extend(files);
        }
    }
    circles
}

/// The files from `start` back to `start`, by a breadth-first search.
fn shortest_circle<'a>(imports: &Imports<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let mut seen = BTreeSet::new();
    let mut queue = VecDeque::from([vec![start]]);
    while let Some(way) = queue.pop_front() {
        for &next in imports.get(way[way.len() - 1]).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&way[..], &[next]].concat();
            if next == start {
                return Some(longer);
            }
            if seen.insert(next) {
                queue.push_back(longer);
            }
        }
    }
    None
}
