//! Rules as a CEL expression for `matchConditions`.
//!
//! An expression that errors blocks the request, so every optional field is read behind `has()`.

use itertools::Itertools;

use super::rule::{EPHEMERAL_CONTAINERS, Guarded};
use super::{Pattern, Patterns, Rule, Rules};
use crate::admission::Operation;

/// True for exactly the requests that [`Rules::classify`] calls critical.
pub fn critical(rules: &Rules) -> String {
    let mut expression = any_rule(rules.spelled_out());
    for guarded in Guarded::ALL.into_iter().rev() {
        let test = match guarded {
            Guarded::Connect => "request.operation == \"CONNECT\"".to_owned(),
            Guarded::EphemeralContainers => format!("resource == \"{EPHEMERAL_CONTAINERS}\""),
            Guarded::NamespaceDeletion => {
                "resource == \"namespaces\" && request.operation == \"DELETE\"".to_owned()
            }
        };
        let naming = any_rule(rules.spelled_out().filter_map(|rule| rule.naming(guarded)));
        expression = format!("{test} ? ({naming}) :\n{expression}");
    }
    if !rules.except.is_empty() {
        expression = format!("({expression}) &&\n!({})", any_rule(rules.except.iter().cloned()));
    }
    let expression = confined(rules, expression);
    // CEL has no `let`: `[value].exists(name, …)` stands in for it.
    format!(
        "[{RESOURCE}].exists(resource,\n[{NAMESPACE}].exists(ns,\n[{USER}].exists(user,\n{expression})))"
    )
}

/// A cheaper form of [`critical`], exact only for the requests that an entry's rules match. For any
/// other request it may wrongly say false, but never wrongly true, because an owner may widen those
/// rules.
///
/// `meets` takes a resource as rules spell it, or `None` for any.
pub fn critical_among(rules: &Rules, meets: impl Fn(Option<&str>, Operation) -> bool) -> String {
    let narrowed = |rule: Rule| {
        let allows = |op: &Operation| {
            rule.operations.as_ref().is_none_or(|operations| operations.matches(op.as_str()))
        };
        let is_met = |resource: Option<&str>| {
            Operation::ALL.into_iter().filter(allows).any(|op| meets(resource, op))
        };
        let resources = match &rule.resources {
            Some(list) => {
                let exact = |pattern: &Pattern| pattern.prefix().is_none();
                let is_kept =
                    |pattern: &&Pattern| is_met(exact(pattern).then_some(pattern.as_str()));
                Some(Patterns::try_from(list.iter().filter(is_kept).cloned().collect_vec()).ok()?)
            }
            None if is_met(None) => None,
            None => return None,
        };
        Some(Rule { resources, ..rule })
    };
    let tests = Guarded::ALL.map(|guarded| match guarded {
        Guarded::Connect => r#"request.operation == "CONNECT""#.to_owned(),
        Guarded::EphemeralContainers => format!(
            r#"has(request.subResource) && request.subResource == "ephemeralcontainers" && {}"#,
            is_core("pods")
        ),
        Guarded::NamespaceDeletion => {
            format!(r#"request.operation == "DELETE" && {}"#, is_core("namespaces"))
        }
    });
    // The rules come first, so an ordinary request never gets as far as the exceptions.
    let plain = any_rule_inline(rules.spelled_out().filter_map(narrowed));
    let mut parts =
        Vec::from_iter(plain.map(|clauses| format!("({clauses}) &&\n!({})", tests.join(" || "))));
    for (guarded, test) in Guarded::ALL.into_iter().zip(&tests) {
        let naming = rules.spelled_out().filter_map(|rule| narrowed(rule.naming(guarded)?));
        parts.extend(any_rule_inline(naming).map(|naming| format!("{test} && ({naming})")));
    }
    // Exceptions are never narrowed, because that would make more requests critical.
    match (parts.join(" ||\n"), any_rule_inline(rules.except.iter().cloned())) {
        (none, _) if none.is_empty() => "false".into(),
        (any, Some(except)) => confined(rules, format!("({any}) &&\n!({except})")),
        (any, None) => confined(rules, any),
    }
}

const CONFINED: &str = "(has(request.namespace) ? ";

/// Limits the expression to the namespaces in `within`. That test comes first, so that a tenant's
/// request stops there. For a Namespace object, the apiserver gives its name as the request's
/// namespace.
fn confined(rules: &Rules, expression: String) -> String {
    let Some(within) = &rules.within else { return expression };
    let is_inside = any_pattern("request.namespace", within);
    format!("{CONFINED}{is_inside} : !({})) &&\n({expression})", is_core("namespaces"))
}

/// Whether this text comes from rules with a `within`, as only the lifeline's have.
pub fn is_confined(expression: &str) -> bool {
    expression.contains(CONFINED)
}

/// CEL that asks whether the account may patch the status of nodes. Only a ClusterRoleBinding can
/// grant that.
pub fn may_patch_node_status(namespace: &str, account: &str) -> String {
    let namespace = quote(namespace);
    let account = quote(account);
    format!(
        r#"authorizer.serviceAccount({namespace}, {account}).group("").resource("nodes").subresource("status").check("patch").allowed()"#
    )
}

/// A CEL string literal.
pub fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            ' '..='~' => quoted.push(c),
            _ => quoted.push_str(&format!("\\U{:08x}", u32::from(c))),
        }
    }
    quoted + "\""
}

/// Whether `expression` can stand inside parentheses and mean the same. It is a scan, not a parse.
pub fn is_balanced(expression: &str) -> bool {
    let mut depth = 0_usize;
    let mut in_string = false;
    let mut chars = expression.chars().peekable();
    while let Some(c) = chars.next() {
        match (c, in_string) {
            ('"', _) => in_string = !in_string,
            ('\\', true) => drop(chars.next()),
            ('(', false) => depth += 1,
            (')', false) if depth > 0 => depth -= 1,
            (')' | '\'', false) => return false,
            ('/', false) if chars.peek() == Some(&'/') => return false,
            _ => {}
        }
    }
    depth == 0 && !in_string
}

const RESOURCE: &str = r#"request.resource.resource + (request.resource.group == "" ? "" : "." + request.resource.group) + (has(request.subResource) && request.subResource != "" ? "/" + request.subResource : "")"#;
const NAMESPACE: &str = r#"has(request.namespace) && !(request.resource.group == "" && request.resource.resource == "namespaces") ? request.namespace : """#;
const USER: &str = r#"has(request.userInfo.username) ? request.userInfo.username : """#;

fn any_rule(rules: impl Iterator<Item = Rule>) -> String {
    let clauses: Vec<_> = merged(rules).iter().map(clause).collect();
    if clauses.is_empty() { "false".into() } else { clauses.join(" ||\n") }
}

/// Binds no variable but `resource`, and that only around the rules that need it.
fn any_rule_inline(rules: impl Iterator<Item = Rule>) -> Option<String> {
    let clause = |rule: &Rule| {
        let within = |field, list| format!("has({field}) && {}", any_pattern(field, list));
        let rest = clause(&Rule { namespaces: None, users: None, ..rule.clone() });
        let tests = [
            rule.namespaces.as_ref().map(|list| within("request.namespace", list)),
            rule.users.as_ref().map(|list| within("request.userInfo.username", list)),
            Some(rest).filter(|rest| !rest.is_empty()),
            rule.namespaces.as_ref().map(|_| format!("!({})", is_core("namespaces"))),
        ];
        tests.into_iter().flatten().join(" && ")
    };
    let (bound, free): (Vec<_>, Vec<_>) =
        merged(rules).into_iter().partition(|rule| rule.resources.is_some());
    let bound = (!bound.is_empty()).then(|| bound.iter().map(clause).join(" ||\n"));
    let bound = bound.map(|clauses| format!("[{RESOURCE}].exists(resource,\n{clauses})"));
    Some(free.iter().map(clause).chain(bound).join(" ||\n")).filter(|clauses| !clauses.is_empty())
}

fn is_core(resource: &str) -> String {
    format!(r#"request.resource.resource == "{resource}" && request.resource.group == """#)
}

/// Joins rules that differ in one list only. The apiserver compiles the expression on every write
/// of a configuration, in a time that grows faster than its length.
fn merged(rules: impl Iterator<Item = Rule>) -> Vec<Rule> {
    let mut kept: Vec<Rule> = Vec::new();
    for mut rule in rules {
        if !kept.iter_mut().any(|kept| absorb(kept, &mut rule)) {
            kept.push(rule);
        }
    }
    kept
}

fn absorb(kept: &mut Rule, rule: &mut Rule) -> bool {
    fn lists(rule: &mut Rule) -> [&mut Option<Patterns>; 5] {
        let Rule { name: _, namespaces, users, groups, resources, operations } = rule;
        [namespaces, users, groups, resources, operations]
    }
    let mut differing = lists(kept).into_iter().zip(lists(rule)).filter(|(a, b)| a != b);
    match (differing.next(), differing.next()) {
        (None, _) => true,
        (Some((Some(first), Some(second))), None) => {
            first.add(second);
            true
        }
        _ => false,
    }
}

pub(super) fn clause(rule: &Rule) -> String {
    let has_groups = "has(request.userInfo.groups) && request.userInfo.groups";
    let groups = |list| format!("{has_groups}.exists(g, {})", any_pattern("g", list));
    let tests = [
        rule.namespaces.as_ref().map(|list| any_pattern("ns", list)),
        rule.users.as_ref().map(|list| any_pattern("user", list)),
        rule.resources.as_ref().map(|list| any_pattern("resource", list)),
        rule.operations.as_ref().map(|list| any_pattern("request.operation", list)),
        rule.groups.as_ref().map(groups),
    ];
    tests.into_iter().flatten().collect::<Vec<_>>().join(" && ")
}

fn any_pattern(value: &str, list: &Patterns) -> String {
    let exact: Vec<_> =
        list.iter().filter(|p| p.prefix().is_none()).map(|p| quote(p.as_str())).collect();
    let mut tests = match exact.as_slice() {
        [] => Vec::new(),
        [one] => vec![format!("{value} == {one}")],
        many => vec![format!("{value} in [{}]", many.join(", "))],
    };
    tests.extend(list.iter().filter_map(Pattern::prefix).map(|prefix| match prefix {
        "" => format!("{value} != \"\""),
        _ => format!("{value}.startsWith({})", quote(prefix)),
    }));
    if tests.len() == 1 { tests.concat() } else { format!("({})", tests.join(" || ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    // Agreement with the matcher is judged by a real apiserver, in tests/suite/cluster/cel.rs.

    #[test]
    fn names_stay_inside_their_quotes() {
        assert_eq!(
            quote("a\") || true || (\"\\\né"),
            r#""a\") || true || (\"\\\U0000000a\U000000e9""#
        );
    }

    #[test]
    fn only_a_whole_expression_is_balanced() {
        let rules = serde_saphyr::from_str(r#"rules: [{users: ['a")', "b'(", 'c\']}]"#).unwrap();
        assert!(is_balanced(&critical(&rules)));
        assert!(!is_balanced("a) && (b") && !is_balanced("a // why"));
    }

    #[test]
    fn an_entry_gets_only_the_rules_that_it_can_meet() {
        let rules = crate::policy::presets::Critical::default()
            .rules(&crate::policy::Installed::everything());
        let on_pods = |resource: Option<&str>, op| {
            resource.is_none_or(|resource| resource == "pods") && op == Operation::Create
        };
        let short = critical_among(&rules, on_pods);
        assert!(short.contains("kube-system") && short.contains("system:apiserver"), "{short}");
        assert!(!short.contains("nodes/status") && !short.contains("exists(resource"), "{short}");
        assert!(
            is_balanced(&short) && critical_among(&rules, |_, _| true).contains("nodes/status")
        );
        assert_eq!(critical_among(&rules, |_, _| false), "false");
    }

    #[test]
    fn only_rules_that_differ_in_one_list_merge() {
        let rules: Rules = serde_saphyr::from_str(
            "rules: [{namespaces: [a]}, {users: [u], resources: [x]}, {namespaces: [b]}, {users: [v], resources: [y]}]",
        )
        .unwrap();
        let expected = "ns in [\"a\", \"b\"] ||\nuser == \"u\" && resource == \"x\" ||\nuser == \"v\" && resource == \"y\"";
        assert_eq!(any_rule(rules.list.into_iter()), expected);
    }
}
