//! Other people's CEL, evaluated on the part of a request that is known.
//!
//! Reading an unknown field is an error. CEL's `&&` and `||` ignore that error if the other side
//! decides the result.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cel::common::ast::{Expr, IdedExpr};
use cel::parser::PrattParser;
use cel::{Context, Env, Value};
use serde_json::json;

use crate::admission::Operation;
use crate::analysis::start::Write;

pub struct Conditions {
    env: Arc<Env>,
    /// Keyed by the text and by whether a pod's spec is known. `None` if the expression cannot be
    /// parsed, or could take too long.
    parsed: BTreeMap<(String, bool), Option<IdedExpr>>,
}

/// What an admission policy's expression can read beyond the write.
#[derive(Default)]
pub struct Extras<'a> {
    pub pod_spec: Option<&'a serde_json::Value>,
    variables: HashMap<String, Value>,
}

const KNOWN: [&str; 13] = [
    "request.operation",
    "request.namespace",
    "request.resource",
    "request.subResource",
    "request.requestResource",
    "request.requestSubResource",
    "request.dryRun",
    "request.userInfo.username",
    "request.userInfo.groups",
    "request.kind",
    "object.kind",
    "object.metadata.namespace",
    "object.metadata.labels",
];

// The CEL crate does not limit cost, so these limits take the place of the apiserver's.
const MAX_BYTES: usize = 16 << 10;
const MAX_OPERATORS: usize = 1000;
const MAX_NESTING: u16 = 24;
const MAX_DEPTH: usize = 30;
const MAX_STEPS: usize = 200_000;

impl Default for Conditions {
    fn default() -> Self {
        Self { env: Arc::new(Env::stdlib()), parsed: BTreeMap::new() }
    }
}

impl Conditions {
    /// Returns `None` if the result depends on something unknown.
    pub fn holds(&mut self, expression: &str, write: &Write) -> Option<bool> {
        self.holds_with(expression, write, &Extras::default())
    }

    pub fn holds_with(
        &mut self,
        expression: &str,
        write: &Write,
        extras: &Extras<'_>,
    ) -> Option<bool> {
        match self.evaluate(expression, write, extras)? {
            Value::Bool(holds) => Some(holds),
            _ => None,
        }
    }

    /// A variable whose value is unknown is left undefined, so that whatever reads it is unknown
    /// too.
    pub fn define(
        &mut self,
        (name, expression): (&str, &str),
        write: &Write,
        extras: &mut Extras<'_>,
    ) {
        let value = self.evaluate(expression, write, extras);
        // Without a limit, each variable could be many times larger than the one before.
        let value = value.filter(|value| format!("{value:?}").len() <= 16 * MAX_BYTES);
        extras.variables.extend(value.map(|value| (name.into(), value)));
    }

    fn evaluate(&mut self, expression: &str, write: &Write, extras: &Extras<'_>) -> Option<Value> {
        let has_spec = extras.pod_spec.is_some();
        let parsed = self.parsed.entry((expression.into(), has_spec));
        let parsed = parsed.or_insert_with(|| parse(expression, has_spec)).as_ref()?;
        let mut context = Context::with_env(self.env.clone());
        let (request, object) = variables(write);
        context.add_variable("request", request).ok()?;
        context.add_variable_from_value("variables", extras.variables.clone());
        if let Some(mut object) = object {
            object["spec"] = extras.pod_spec.cloned().unwrap_or_default();
            context.add_variable("object", object).ok()?;
        }
        context.resolve(parsed).ok()
    }
}

/// The crate's default parser overflows the stack on input that this one refuses, and is far larger.
fn parse(expression: &str, has_spec: bool) -> Option<IdedExpr> {
    // The parser recurses on each of these characters, with no limit of its own.
    let count = |marks: &str| expression.matches(|c| marks.contains(c)).count();
    let is_short =
        expression.len() <= MAX_BYTES && count("+-*/%.[<>=") + 10 * count("?") <= MAX_OPERATORS;
    let short = is_short.then_some(expression)?;
    let mut parsed = PrattParser::new()
        .enable_optional_syntax(true)
        .max_recursion_depth(MAX_NESTING)
        .parse(short)
        .ok()?;
    // The number of commas bounds the length of any list, except for the request's own lists.
    let width = 16.max(count(",") + 1);
    (restrict(&mut parsed.expr, (width, has_spec), 0)? <= MAX_STEPS).then_some(parsed)
}

/// Replaces each read of an unknown field with an error. Returns an upper bound on the steps of an
/// evaluation.
fn restrict(expr: &mut Expr, (width, has_spec): (usize, bool), depth: usize) -> Option<usize> {
    let of = |child: &mut IdedExpr| {
        restrict(
            &mut child.expr,
            (width, has_spec),
            Some(depth + 1).filter(|depth| *depth < MAX_DEPTH)?,
        )
    };
    let is_known = |path: &str| {
        KNOWN
            .iter()
            .chain(has_spec.then_some(&"object.spec"))
            .any(|known| format!("{path}.").starts_with(&format!("{known}.")))
    };
    let steps = match (path(expr, MAX_DEPTH), &mut *expr) {
        (Some(path), _) if is_known(&path) => 0,
        (Some(_), _) | (_, Expr::Map(_) | Expr::Struct(_)) => {
            *expr = Expr::Ident("@unknown".into());
            0
        }
        (_, Expr::Select(select)) => of(&mut select.operand)?,
        (_, Expr::List(list)) => list.elements.iter_mut().map(of).sum::<Option<usize>>()?,
        (_, Expr::Call(call)) => call
            .target
            .iter_mut()
            .map(|child| &mut **child)
            .chain(&mut call.args)
            .map(of)
            .sum::<Option<usize>>()?,
        (_, Expr::Comprehension(comprehension)) => {
            let range = of(&mut comprehension.iter_range)?;
            let rounds = match &comprehension.iter_range.expr {
                Expr::List(list) => list.elements.len(),
                _ => width,
            };
            // Each step of the range may have doubled what the body works on.
            range.checked_add(
                of(&mut comprehension.loop_step)?
                    .checked_mul(rounds)?
                    .checked_mul(growth(&comprehension.iter_range.expr))?,
            )?
        }
        _ => 0,
    };
    Some(steps + 1).filter(|steps| *steps <= MAX_STEPS)
}

/// How many values the expression joins with `+`.
fn growth(expr: &Expr) -> usize {
    match expr {
        Expr::Call(call) if call.func_name == "_+_" => {
            call.args.iter().map(|argument| growth(&argument.expr)).sum()
        }
        Expr::Call(call) => {
            call.args.iter().map(|argument| growth(&argument.expr)).max().unwrap_or(1)
        }
        Expr::List(list) => {
            list.elements.iter().map(|element| growth(&element.expr)).max().unwrap_or(1)
        }
        Expr::Comprehension(comprehension) => growth(&comprehension.iter_range.expr)
            .saturating_mul(growth(&comprehension.loop_step.expr)),
        _ => 1,
    }
}

/// The field of the request or its object that `expr` reads, such as `object.metadata.name`.
fn path(expr: &Expr, depth: usize) -> Option<String> {
    match expr {
        Expr::Ident(name) => ["request", "object"].contains(&&**name).then(|| name.clone()),
        Expr::Select(select) => {
            Some(format!("{}.{}", path(&select.operand.expr, depth.checked_sub(1)?)?, select.field))
        }
        _ => None,
    }
}

/// The variables as the apiserver provides them, with empty fields left out.
fn variables(write: &Write) -> (serde_json::Value, Option<serde_json::Value>) {
    let envelope = &write.request.envelope;
    let (group, resource, subresource) = write.request.parts();
    let named = json!({"group": group, "version": "v1", "resource": resource});
    let mut request = json!({"operation": envelope.operation, "resource": named, "requestResource": named, "dryRun": false});
    for (key, value) in [
        ("namespace", &*envelope.namespace),
        ("subResource", subresource),
        ("requestSubResource", subresource),
    ] {
        if !value.is_empty() {
            request[key] = value.into();
        }
    }
    let kind = match (resource, subresource) {
        (_, "binding") => "Binding",
        (_, "eviction" | "scale" | "exec" | "attach" | "portforward" | "proxy") => "",
        (_, "token") => "TokenRequest",
        ("pods", _) => "Pod",
        ("nodes", _) => "Node",
        ("leases", _) => "Lease",
        ("configmaps", _) => "ConfigMap",
        ("secrets", _) => "Secret",
        ("serviceaccounts", _) => "ServiceAccount",
        ("endpointslices", _) => "EndpointSlice",
        ("certificatesigningrequests", _) => "CertificateSigningRequest",
        _ => "",
    };
    let group = if kind == "TokenRequest" { "authentication.k8s.io" } else { group };
    if !kind.is_empty() {
        request["kind"] = json!({"group": group, "version": "v1", "kind": kind});
    }
    if write.is_guess {
        return (request, None);
    }
    request["userInfo"] = json!({"username": envelope.user, "groups": envelope.groups});
    let mut metadata = json!({"namespace": envelope.namespace});
    if !write.labels.is_empty() {
        metadata["labels"] = json!(write.labels);
    }
    let is_known = kind == "Pod" && envelope.operation != Operation::Delete;
    (request, is_known.then(|| json!({"kind": kind, "metadata": metadata})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_known_is_undecided_unless_it_cannot_matter() {
        let write =
            Write::pod_creation("DaemonSet", "kube-system", &[("app".into(), "cni".into())].into());
        let nested =
            |body: &str| (0..40).fold("true".to_owned(), |inner, _| body.replace('%', &inner));
        for (expression, expected) in [
            ("request.namespace != 'kube-system'", Some(false)),
            ("!('system:nodes' in request.userInfo.groups)", Some(true)),
            ("request.userInfo.username.matches('^system:serviceaccount:kube-.*')", Some(true)),
            ("request.userInfo.groups.exists(g, g.endsWith(':kube-system'))", Some(true)),
            ("has(request.subResource) || request.kind.kind != 'Pod'", Some(false)),
            (
                "object.metadata.labels['app'] == 'cni' && !has(object.metadata.labels.skip)",
                Some(true),
            ),
            ("object.metadata.labels[?'skip'].orValue('') == ''", Some(true)),
            ("has(object.spec.hostNetwork)", None),
            ("has(object.metadata.annotations)", None),
            ("has(request.name)", None),
            ("[object].exists(o, has(o.spec))", None),
            ("object.?spec.hasValue()", None),
            ("oldObject == null", None),
            ("authorizer.group('').resource('pods').check('get').allowed()", None),
            ("has(object.spec.x) && request.operation == 'DELETE'", Some(false)),
            ("has(object.spec.x) || request.operation == 'CREATE'", Some(true)),
            ("request.operation", None),
            ("((", None),
            (&nested("[1, 2, 3].all(x, %)"), None),
            (&format!("['a'].all(x, {})", nested("[x + x + x].all(x, %)")), None),
            (&"(".repeat(10_000), None),
            (&format!("{}1 > 0", "1+".repeat(8000)), None),
            (&format!("{}1 > 0", "1+".repeat(990)), None),
            (&format!("{}true", "!(".repeat(8000)), None),
            (&format!("{}true", "true?false:".repeat(1400)), None),
            (&format!("request{}", ".a".repeat(8000)), None),
        ] {
            assert_eq!(
                Conditions::default().holds(expression, &write),
                expected,
                "{expression:.80}"
            );
        }
    }
}
