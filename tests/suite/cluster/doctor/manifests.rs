//! `doctor -f`, which needs no cluster.

use serde_json::{Value, json};

use super::{Report, flowed};
use crate::support::guard::{Output, run, run_with_input};
use crate::support::pki::{Ca, base64, days};
use crate::support::{Folder, assert_has};

const CHART: &str = include_str!("chart.yaml");
const FINDINGS: [&str; 3] =
    ["error port-mismatch hook", "warning blocks-itself hook", "warning blocks-critical hook"];

fn piped(input: impl AsRef<[u8]>) -> Output {
    run_with_input(&["doctor", "-o", "json", "-f", "-"], input.as_ref())
}

fn objects() -> Vec<Value> {
    serde_saphyr::from_multiple(CHART).unwrap()
}

#[test]
fn every_form_of_the_same_manifests_gives_the_same_findings() {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects()});
    let pretty = serde_json::to_string_pretty(&list).unwrap();
    let each = || objects().iter().map(Value::to_string).collect::<Vec<_>>();
    let typed = |mut item: Value| {
        let [version, kind] =
            ["apiVersion", "kind"].map(|key| item.as_object_mut().unwrap().remove(key).unwrap());
        json!({"apiVersion": version, "kind": format!("{}List", kind.as_str().unwrap()), "items": [item]}).to_string()
    };
    let utf16 =
        [0xFF, 0xFE].into_iter().chain(CHART.encode_utf16().flat_map(u16::to_le_bytes)).collect();
    let texts = [
        CHART.to_owned(),
        CHART.replace('\n', "\r\n"),
        format!("\u{feff}{}", CHART.replace("\n---\n", "\n\u{feff}--- # next\n\n---\n")),
        format!("%YAML 1.2\n{}...\n", CHART),
        format!("Pulled: chart:1.0\nDigest: sha256:00\n{CHART}"),
        CHART.replace("    app: hook\n  ports", "    app: other\n    app: hook\n  ports"),
        format!("{CHART}{CHART}"),
        serde_saphyr::to_string(&list).unwrap(),
        pretty.replace("  ", "\t"),
        json!(objects()).to_string(),
        each().join("\n"),
        each().join("\n---\n"),
        objects().into_iter().map(typed).collect(),
    ];
    for input in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let report = Report::read(&piped(&input));
        assert_eq!(report.code, 1, "{}\n{:#}", String::from_utf8_lossy(&input), report.json);
        report.assert_is(&FINDINGS);
    }

    let folder = Folder::new();
    std::fs::create_dir_all(folder.path("deep/.git")).unwrap();
    std::os::unix::fs::symlink(folder.root(), folder.path("deep/loop")).unwrap();
    for (object, name) in each().iter().zip(["a.yaml", "deep/b.YML", "c.json", "deep/d.yml"]) {
        folder.write(name, object);
    }
    folder.write("README.md", "{ not: [yaml");
    folder.write("deep/.git/x.yaml", "{ not: [yaml");
    folder.write("empty.yaml", "");
    let report = Report::read(&run(&["doctor", "-o", "json", "-f", &folder.path("")]));
    report.assert_is(&FINDINGS);
    assert_eq!(report.code, 1);
}

#[test]
fn manifests_are_judged_only_on_what_they_show() {
    let exempt = "    namespaceSelector: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, hooks]}]}\n";
    let sound = CHART.replace("targetPort: webhook", "targetPort: https") + exempt;
    let text =
        run_with_input(&["doctor", "--fail-on", "warning", "-f", "-"], sound.as_bytes()).success();
    assert_has(
        &flowed(&text.stdout),
        &["Could not check:", "served certificates", "as far as manifests show"],
    );

    let bundle = |pem: &str| {
        sound.replace(
            "    clientConfig:\n",
            &format!("    clientConfig:\n      caBundle: {}\n", base64(pem)),
        )
    };
    let injected = |text: String| {
        text.replace(
            "  name: hook\nwebhooks",
            "  name: hook\n  annotations: {cert-manager.io/inject-ca-from: a/b}\nwebhooks",
        )
    };
    let labelled =
        "---\n{apiVersion: v1, kind: Namespace, metadata: {name: hooks, labels: {skip: 'yes'}}}\n";
    let opt_out = CHART.replace("targetPort: webhook", "targetPort: https")
        + "    namespaceSelector: {matchExpressions: [{key: skip, operator: DoesNotExist}]}\n";
    let cases: [(String, &[&str]); 11] = [
        (sound.replace("targetPort: https", "targetPort: 8444"), &["warning port-mismatch hook"]),
        (sound.replace("- port: 443", "- port: 8443"), &["error port-mismatch hook"]),
        (sound.replace("        name: hook\n    rules", "        name: elsewhere\n    rules"), &[]),
        (bundle("garbage"), &["error bundle-invalid hook"]),
        (bundle(&Ca::valid("ca", days(-9, -1)).pem()), &["error bundle-invalid hook"]),
        (bundle(&Ca::valid("ca", days(-90, 3)).pem()), &["warning certificate-expiring hook"]),
        (bundle(&Ca::new("ca").pem()), &[]),
        (bundle("\n"), &[]),
        (injected(bundle("\n")), &[]),
        (opt_out.clone(), &["warning blocks-critical hook", "warning blocks-itself hook"]),
        (opt_out + labelled, &["warning blocks-critical hook"]),
    ];
    for (input, expected) in cases {
        Report::read(&piped(input)).assert_is(expected);
    }
}

#[test]
fn what_cannot_be_read_is_named_with_its_place_and_hides_nothing() {
    let (folder, start) = (Folder::new(), CHART.lines().count() + 1);
    let last = CHART
        .rsplit("---\n")
        .next()
        .unwrap()
        .replace("  name: hook\nwebhooks", "  name: other\nwebhooks");
    for (document, line, parts) in [
        (
            "kind: Secret\nstringData:\n  key: SECRET-BODY\n b: [".to_owned(),
            4,
            vec!["not valid YAML"],
        ),
        ("{\n\"kind\": \"Secret\",\n\"a\": ]}".into(), 3, vec!["not valid JSON"]),
        ("a: b\n{{- if .Values.x }}\nc: d".into(), 2, vec!["helm template"]),
        ("# only\njust words".into(), 2, vec!["not a Kubernetes object"]),
        (
            last.replace("[pods]", "pods"),
            1,
            vec!["Configuration other", "webhooks[0].rules[0].resources"],
        ),
        (last.clone() + "    timeoutSeconds: soon\n", 1, vec!["webhooks[0].timeoutSeconds"]),
        (last.clone() + "    timeoutSeconds: 4294967295\n", 1, vec!["from 1 to 30"]),
        (last.clone() + "    failurePolicy: ignore\n", 1, vec!["Fail or Ignore"]),
        (last.replace("k8s.io/v1", "k8s.io/v1beta1"), 1, vec!["v1beta1"]),
        (last.replace("kind: Validating", "kind: validating"), 1, vec!["its kind must be"]),
        (
            "kind: List\nitems: [{}, {kind: Service, apiVersion: v1, spec: {ports: 1}}]".into(),
            1,
            vec!["item 2", "spec.ports"],
        ),
    ] {
        let path = folder.write("all.yaml", format!("{CHART}---\n{document}"));
        let output = run(&["doctor", "-o", "json", "-f", &path]).failure(&parts);
        assert_has(&output.stderr, &[&format!("all.yaml, line {}:", start + line)]);
        assert!(!format!("{output:?}").contains("SECRET-BODY"));
        Report::read(&output).assert_is(&FINDINGS);
    }
    piped("").failure(&["standard input", "no Kubernetes object"]);
    piped(b"\xC3\x28").failure(&["not text"]);
    piped("[".repeat(100_000)).failure(&["line 1"]);
    run(&["doctor", "-f", &folder.path("absent")]).failure(&["absent", "check the path"]);
    run(&["doctor", "-f", &Folder::new().path("")]).failure(&["holds no .yaml"]);
}

#[test]
fn a_hostile_name_stays_one_word_of_text() {
    for name in [
        "a'; echo pwned; '",
        "$(echo pwned)`echo pwned`",
        "--all",
        "a\n  echo pwned\x1b[2J",
        &"x".repeat(300),
    ] {
        let mut objects = objects();
        objects[3]["metadata"]["name"] = name.into();
        let input = json!(objects).to_string();
        let text = run_with_input(&["doctor", "-f", "-"], input.as_bytes()).stdout;
        assert!(
            !text.contains('\x1b')
                && text.lines().all(|l| l.len() <= 100
                    || l.contains("  webhook-guard ")
                    || l.contains("  kubectl ")),
            "{text}"
        );

        let command = super::commands(&Report::read(&piped(input)).json["findings"][0]).remove(0);
        let script = command.replacen("webhook-guard rescue", "printf '<%s>'", 1);
        let words = std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        let flag = if name.starts_with('-') { "<-->" } else { "" };
        let escaped = name.replace('\n', "\\n").replace('\x1b', "\\u{1b}");
        assert_eq!(String::from_utf8(words).unwrap(), format!("{flag}<{escaped}>"));
    }
}

#[test]
fn a_headless_service_is_a_risk_and_an_ordinary_one_is_not() {
    for (cluster_ip, expected) in [("None", &["warning unreachable hook"][..]), ("", &[])] {
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "hook", "namespace": "vendor"},
            "spec": {"clusterIP": cluster_ip, "ports": [{"port": 443}]},
        });
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "hook"},
            "webhooks": [{"name": "hook.example.com", "clientConfig": {"service": {"name": "hook", "namespace": "vendor"}}}],
        });
        Report::read(&piped(json!([service, configuration]).to_string())).assert_is(expected);
    }
}
