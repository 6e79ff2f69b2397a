//! Services, ports, dials and certificates.

use serde_json::{Value, json};

use super::{CRDS, Report, commands, crd, harmless, routing_cluster, server, service_config};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::pki::{Ca, base64, days};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, free_address, wait_until};

/// A pooled cluster. It will do wherever the apiserver itself need not call a Service.
fn cluster_for_services() -> Cluster {
    let cluster = Cluster::start();
    cluster.namespace("hooks");
    cluster
}

fn install(cluster: &Cluster, name: &str, client_config: Value) {
    cluster.configure(VALIDATING, name, &[harmless(client_config)]);
}

/// The webhook `half`, of whose two ready endpoints only one listens.
fn install_half_dead(cluster: &Cluster) -> Webhook {
    let half = cluster.plant_server("half");
    cluster.plant_endpoint("half", "half-1", free_address(), true);
    install(cluster, "half", service_config("half", &half));
    half
}

/// No kubelet runs here, so no port-forward can be tried. That says nothing about the pods.
fn report_from_afar(cluster: &Cluster) -> Report {
    let afar = Report::of(cluster, "admin", &["--via", "port-forward"]);
    for finding in afar.findings() {
        assert_ne!(finding["code"], "unreachable");
        assert_ne!(finding["code"], "certificate-untrusted");
    }
    afar
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_fault_of_a_service_or_its_ports_is_one_finding() {
    let cluster = cluster_for_services();
    let any = server("any");
    let ports = || json!([{"name": "metrics", "containerPort": 8080}, {"name": "https", "containerPort": 8443}]);

    install(&cluster, "orphan", service_config("gone", &any));
    cluster.configure(MUTATING, "orphan-too", &[harmless(service_config("gone", &any))]);
    for (name, target, pod_ports) in [
        ("no-pods", json!(8443), None),
        ("unready", json!(8443), Some(ports())),
        ("unready-by-name", json!("https"), Some(ports())),
        ("declares-nothing", json!(8443), Some(json!([]))),
        ("wrong-number", json!(8444), Some(ports())),
        ("wrong-name", json!("http-s"), Some(ports())),
    ] {
        cluster.plant_service(name, target);
        pod_ports
            .into_iter()
            .for_each(|ports| cluster.plant_pod(name, &format!("{name}-0"), ports));
        install(&cluster, name, service_config(name, &any));
    }
    cluster.plant_endpoint("unready", "unready-0", any.address, false);

    let sound = cluster.plant_server("sound");
    install(&cluster, "sound", service_config("sound", &sound));
    let mut other_port = service_config("sound", &sound);
    other_port["service"]["port"] = 9443.into();
    install(&cluster, "lacks-port", other_port);

    let undeclared = server("undeclared");
    cluster.plant_service("undeclared", undeclared.address.port().into());
    cluster.plant_pod("undeclared", "undeclared-0", ports());
    cluster.plant_endpoint("undeclared", "undeclared-0", undeclared.address, true);
    install(&cluster, "undeclared", service_config("undeclared", &undeclared));

    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[
        "error service-missing orphan-too",
        "error no-endpoints no-pods",
        "error no-endpoints unready",
        "error no-endpoints unready-by-name",
        "error no-endpoints declares-nothing",
        "error port-mismatch wrong-number",
        "error port-mismatch wrong-name",
        "error port-mismatch lacks-port",
    ]);
    assert_eq!(report.code, 1);
    let orphan = report.finding("service-missing", "orphan-too");
    assert_eq!(
        orphan["also"],
        json!([{"kind": "ValidatingWebhookConfiguration", "name": "orphan"}])
    );
    report.assert_says("no-endpoints", "no-pods", &["no pod matches its selector, app=no-pods"]);
    report.assert_says(
        "port-mismatch",
        "wrong-name",
        &["http-s", "8443 (https)", "listens on 8443"],
    );
    report.assert_says("port-mismatch", "lacks-port", &["9443", "ports: 443"]);

    commands(orphan).iter().for_each(|command| cluster.paste(command));
    assert!(cluster.configuration(VALIDATING, "orphan").is_none());
    assert!(cluster.configuration(MUTATING, "orphan-too").is_none());

    let afar = report_from_afar(&cluster);
    assert_eq!(afar.finding("port-mismatch", "undeclared")["severity"], "warning");
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_fault_of_an_endpoint_or_its_certificate_is_one_finding() {
    let cluster = cluster_for_services();
    let sound = cluster.plant_server("sound");
    install(&cluster, "sound", service_config("sound", &sound));
    let _half = install_half_dead(&cluster);

    // Of three pods, one serves a certificate from before the CA was made again.
    let mixed = cluster.plant_server("mixed");
    let mut old = server("mixed");
    let mut unready = server("mixed");
    old.inject(Fault::RegeneratedCa);
    unready.inject(Fault::Expired);
    cluster.plant_endpoint("mixed", "mixed-old", old.address, true);
    cluster.plant_endpoint("mixed", "mixed-unready", unready.address, false);
    install(&cluster, "mixed", service_config("mixed", &mixed));

    let mut uninjected = harmless(service_config("sound", &sound));
    uninjected["clientConfig"]["caBundle"].take();
    let metadata = json!({"name": "uninjected", "annotations": {"cert-manager.io/inject-ca-from": "hooks/ca"}});
    cluster.create(VALIDATING, &json!({"metadata": metadata, "webhooks": [uninjected]}));

    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[
        "error unreachable half",
        "error certificate-untrusted mixed",
        "error bundle-invalid uninjected",
    ]);
    assert_eq!(report.code, 1);
    report.assert_says("unreachable", "half", &["pod half-1", "refused", "Some ready endpoints"]);
    report.assert_says(
        "certificate-untrusted",
        "mixed",
        &["pod mixed-old", "same name", "trusted: pod mixed-0", "delete pod/mixed-old "],
    );
    assert!(!report.json.to_string().contains("mixed-unready"));
    report.assert_says("bundle-invalid", "uninjected", &["inject-ca-from=hooks/ca"]);

    let afar = report_from_afar(&cluster);
    assert_has(&afar.unchecked(), &["not-dialled", "pod half-1", "could not try"]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_fault_of_a_conversion_webhook_is_one_finding() {
    let cluster = cluster_for_services();
    let any = server("any");
    let sound = cluster.plant_server("sound");
    cluster.plant_service("no-pods", json!(8443));
    // Admission webhooks share both Services, and are reported apart from the conversions.
    install(&cluster, "sound", service_config("sound", &sound));
    install(&cluster, "no-pods", service_config("no-pods", &any));
    for (plural, service, webhook) in [
        ("fines", "sound", &sound),
        ("losts", "lost", &any),
        ("alsos", "lost", &any),
        ("strangers", "sound", &any),
        ("idles", "no-pods", &any),
    ] {
        let config = service_config(service, webhook);
        cluster.create(CRDS, &crd(plural, "example.com", &["v1", "v2"], Some(config)));
    }
    // More than a page of them.
    for n in 0..20 {
        cluster.create(CRDS, &crd(&format!("b{n}s"), "example.com", &["v1"], None));
    }

    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[
        "error no-endpoints no-pods",
        "error conversion-broken alsos.example.com",
        "error conversion-broken strangers.example.com",
        "error conversion-broken idles.example.com",
    ]);
    assert_eq!(report.code, 1);
    report.assert_says(
        "conversion-broken",
        "alsos.example.com",
        &["service-missing", "losts.example.com"],
    );
    report.assert_says("conversion-broken", "strangers.example.com", &["certificate-untrusted"]);
    report.assert_says(
        "conversion-broken",
        "idles.example.com",
        &["no-endpoints", "CustomResourceDefinition"],
    );
    report_from_afar(&cluster);
}

/// It refuses the port-forward itself, and so the apiserver does the dial.
#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_broken_webhook_on_everything_is_diagnosed_from_the_apiservers_error() {
    let cluster = routing_cluster();
    // Its port-forwards are refused too, which must not be blamed on it.
    let _half = install_half_dead(&cluster);
    cluster.grant("operator", &super::hardships::documented_role());
    let mut gate = cluster.plant_server("gate");
    let on_everything = entry("gate.example.com", service_config("gate", &gate), everything());
    gate.inject(Fault::RegeneratedCa);
    cluster.configure(VALIDATING, "gate", &[on_everything]);
    wait_until("it is in force", || !cluster.try_pod("shop", "p").is_ok());
    let afar = || Report::of(&cluster, "admin", &["--via", "port-forward"]);
    afar().assert_says("certificate-untrusted", "gate", &["unknown authority", "rescue gate"]);
    gate.inject(Fault::Refused);
    let report = afar();
    report.assert_says("unreachable", "gate", &["connection refused"]);
    assert!(
        report
            .findings()
            .all(|finding| finding["code"] != "unreachable" || finding["name"] == "gate")
    );
    wait_until("the missing right is named", || {
        Report::of(&cluster, "operator", &["--via", "port-forward"])
            .unchecked()
            .contains("grant `get` and `create`")
    });
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn doctor_and_the_apiserver_agree_on_each_url() {
    let cluster = Cluster::start();
    let faulty = |fault| {
        let mut webhook = Webhook::start();
        webhook.inject(fault);
        webhook
    };
    let serving = |ca: Ca, leaf_days| {
        let mut webhook = Webhook::start();
        webhook.listener.certificate = ca.0.issue(&["127.0.0.1"], days(-75, leaf_days)).unwrap();
        webhook.ca = ca;
        webhook.restart();
        webhook
    };
    let spare = Ca::valid("old", days(-9, 2)).pem();
    let cases = [
        ("sound", Webhook::start(), None, ""),
        ("refused", faulty(Fault::Refused), None, "error unreachable"),
        ("reset", faulty(Fault::Reset), None, "error unreachable"),
        ("expired", faulty(Fault::Expired), None, "error certificate-untrusted"),
        ("wrong-name", faulty(Fault::WrongName), None, "error certificate-untrusted"),
        ("regenerated", faulty(Fault::RegeneratedCa), None, "error certificate-untrusted"),
        (
            "root-expired",
            serving(Ca::valid("ca", days(-9, -1)), 90),
            None,
            "error certificate-untrusted",
        ),
        ("leaf-soon", serving(Ca::new("ca"), 13), None, "warning certificate-expiring"),
        (
            "root-soon",
            serving(Ca::valid("ca", days(-90, 3)), 90),
            None,
            "warning certificate-expiring",
        ),
        ("leaf-later", serving(Ca::new("ca"), 15), None, ""),
        ("spare-root-soon", Webhook::start(), Some(format!("{spare}CA")), ""),
        ("garbage", Webhook::start(), Some("not a certificate".into()), "error bundle-invalid"),
        ("newline", Webhook::start(), Some("\n".into()), "error bundle-invalid"),
        ("garbage-beside", Webhook::start(), Some("text\nCA".into()), ""),
    ];
    for (name, webhook, bundle, _) in &cases {
        let mut config = webhook.client_config("/");
        if let Some(bundle) = bundle {
            let pem = bundle.strip_suffix("CA").map(|start| format!("{start}{}", webhook.ca.pem()));
            config["caBundle"] = base64(pem.as_ref().unwrap_or(bundle)).into();
        }
        cluster.namespace(name);
        let own = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}, "timeoutSeconds": 30});
        cluster.configure(VALIDATING, name, &[entry("hook.example.com", config, own)]);
    }
    cluster.await_admission();
    let mut expected = Vec::new();
    for (name, .., finding) in &cases {
        assert_eq!(cluster.try_pod(name, "p").is_ok(), !finding.starts_with("error"), "{name}");
        expected.extend((!finding.is_empty()).then(|| format!("{finding} {name}")));
    }
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&expected.iter().map(String::as_str).collect::<Vec<_>>());
    report.assert_says("certificate-untrusted", "root-expired", &["root CA", "expired"]);
    report.assert_says("certificate-expiring", "leaf-soon", &["in 12 days"]);
    let severities: Vec<_> = report.findings().map(|f| f["severity"].as_str().unwrap()).collect();
    assert!(severities.is_sorted(), "errors come first: {severities:?}");
    Report::of(&cluster, "admin", &["--expiry-window", "400h"])
        .finding("certificate-expiring", "leaf-later");
    assert_eq!(Report::of(&cluster, "admin", &["--fail-on", "never"]).code, 0);

    // One never accepts a connection. The other accepts, and says nothing.
    let (black_hole, mute) =
        (faulty(Fault::BlackHoled), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    cluster.configure(MUTATING, "black-hole", &[harmless(black_hole.client_config("/"))]);
    cluster.configure(
        MUTATING,
        "mute",
        &[harmless(json!({"url": format!("https://{}", mute.local_addr().unwrap())}))],
    );
    let report = Report::of(&cluster, "admin", &["--timeout", "1s"]);
    report.assert_says("unreachable", "black-hole", &["within 1s"]);
    report.assert_says("unreachable", "mute", &["within 1s"]);
}
