//! Real kubectl and the guard, on the same kubeconfigs and environments.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::shipping::run;
use crate::support::apiserver::Cluster;
use crate::support::guard::{BINARY, Output, Setup, merge};
use crate::support::pki::{Ca, base64};
use crate::support::tunnel::Tunnel;
use crate::support::valve::Valve;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{Folder, assert_has, free_address, wait_until};

const ODD: &str = "\
preferences: {}
preferences: {}
contexts: [{name: bare, context: {namespace: shop}}]
users:
  - {name: a, user: {auth-provider: {name: oidc, config: null}}}
  - {name: b, user: {exec: {command: c, interactiveMode: '', env: [{name: A, value: null}]}}}";

/// Changes to the administrator's kubeconfig, and what else the commands get.
#[derive(Default)]
struct Case {
    cluster: Value,
    user: Value,
    env: Vec<(&'static str, String)>,
    flags: &'static str,
}

/// Its folder is the home, and holds the kubeconfig `config`.
struct Laptop {
    cluster: Cluster,
    home: Folder,
    webhook: Webhook,
}

fn user(user: Value) -> Case {
    Case { user, ..Case::default() }
}

fn server(cluster: Value) -> Case {
    Case { cluster, ..Case::default() }
}

fn flags(flags: &'static str) -> Case {
    Case { flags, ..Case::default() }
}

impl Case {
    fn env(mut self, name: &'static str, value: impl ToString) -> Self {
        self.env.push((name, value.to_string()));
        self
    }
}

impl Laptop {
    fn new() -> Self {
        Self::on(Cluster::start())
    }

    /// Its apiserver accepts the client certificate, and so cannot be a pooled one.
    fn with_trusted_certificate() -> Self {
        let ca = Ca::new("clients");
        let laptop = Self::on(Cluster::with("kube-apiserver", |folder| {
            vec![format!("--client-ca-file={}", folder.write("clients.crt", ca.pem()))]
        }));
        laptop.issue_certificate(&ca);
        laptop
    }

    fn on(cluster: Cluster) -> Self {
        let home = Folder::new();
        let webhook = Webhook::start();
        cluster.install("hook", &webhook, &json!({}));
        home.write("ca.crt", cluster.ca.pem());
        Self { cluster, home, webhook }
    }

    /// Writes an X.509 v1 client certificate to `v1.crt` and `v1.key`.
    fn issue_certificate(&self, ca: &Ca) {
        self.home.write("clients.crt", ca.pem());
        self.home.write("clients.key", &ca.0.key_pem);
        let script = "cd \"$0\"; openssl req -new -newkey rsa:2048 -nodes -keyout v1.key -subj /O=system:masters/CN=ann 2>/dev/null |
            openssl x509 -req -CA clients.crt -CAkey clients.key -set_serial 1 -out v1.crt";
        run("sh", &["-ec", script, &self.home.path("")]);
    }

    /// `KUBECONFIG` names the file `first` before the usual one.
    fn listing(&self, first: &str) -> Case {
        Case::default().env("KUBECONFIG", format!("{first}::{}", self.home.path("config")))
    }

    /// The kubeconfig gives this host for the apiserver.
    fn via_host(&self, host: &str) -> Case {
        let port = self.cluster.address.port();
        server(json!({"server": format!("https://{host}:{port}"), "tls-server-name": "localhost"}))
    }

    fn assert_both_connect(&self, cases: impl IntoIterator<Item = (&'static str, Case)>) {
        for (name, case) in cases {
            let outputs = [self.kubectl(&case), self.guard(&case)];
            assert!(outputs.iter().all(|output| output.code == 0), "{name}: {outputs:?}");
        }
    }

    /// A user whose exec plugin prints this status, and adds a line to the file `runs`.
    fn plugin(&self, name: &str, status: Value) -> Value {
        let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
        let script = format!(
            "#!/bin/sh\necho \"$KUBERNETES_EXEC_INFO\" >>\"$HOME/runs\"\ncat <<'END'\n{credential}\nEND"
        );
        std::fs::set_permissions(self.home.write(name, script), PermissionsExt::from_mode(0o755))
            .unwrap();
        let exec = json!({"apiVersion": credential["apiVersion"], "command": format!("./{name}"), "interactiveMode": "IfAvailable", "provideClusterInfo": true});
        json!({"token": "", "exec": exec})
    }

    fn run(&self, case: &Case, program: &str, words: &str) -> Output {
        let mut cluster = json!({"server": format!("https://{}", self.cluster.address), "certificate-authority": "ca.crt"});
        let mut user = json!({"token": "admin"});
        for (section, change) in [(&mut cluster, &case.cluster), (&mut user, &case.user)] {
            merge(section, if change.is_null() { json!({}) } else { change.clone() });
        }
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": user}],
        });
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .env("HOME", self.home.root());
        command
            .env("KUBECONFIG", self.home.write("config", config.to_string()))
            .envs(case.env.clone());
        Output::of(command.args(words.split(' ')).args(case.flags.split_whitespace()))
    }

    fn kubectl(&self, case: &Case) -> Output {
        self.run(case, "kubectl", "get --raw /api/v1/nodes")
    }

    fn guard(&self, case: &Case) -> Output {
        self.run(case, BINARY, "release hook --dry-run")
    }
}

#[test]
#[ignore = "needs kube-apiserver, kubectl and openssl: run `make test`"]
fn the_guard_accepts_each_kubeconfig_and_credential_that_kubectl_does() {
    let laptop = Laptop::with_trusted_certificate();
    let home = &laptop.home;
    let port = laptop.cluster.address.port();
    let wrapped = laptop
        .cluster
        .ca
        .base64()
        .as_bytes()
        .chunks(60)
        .map(|line| String::from_utf8_lossy(line) + "\n")
        .collect::<String>();
    let v1 =
        json!({"clientCertificateData": home.read("v1.crt"), "clientKeyData": home.read("v1.key")});
    home.write("token", "admin\n");
    let cases = [
        ("as it is", Case::default()),
        ("a missing file", laptop.listing(&home.path("absent"))),
        ("an empty file", laptop.listing(&home.write("empty", ""))),
        (
            "no current context",
            laptop.listing(&home.write(
                "first",
                "apiVersion: v1\nkind: Config\ncurrent-context: \"\"\nclusters: null",
            )),
        ),
        ("odd entries that are not in use", laptop.listing(&home.write("odd", ODD))),
        ("an empty token file", user(json!({"tokenFile": "empty"}))),
        ("an empty context", flags("--context=")),
        ("a trailing slash", server(json!({"server": format!("https://127.0.0.1:{port}/")}))),
        (
            "empty fields",
            server(
                json!({"certificate-authority-data": "", "proxy-url": "", "tls-server-name": ""}),
            ),
        ),
        (
            "wrapped base64",
            server(json!({"certificate-authority": "", "certificate-authority-data": wrapped})),
        ),
        (
            "no verification",
            server(json!({"certificate-authority": "", "insecure-skip-tls-verify": true})),
        ),
        (
            "a v1 certificate",
            user(json!({"token": "", "client-certificate": "v1.crt", "client-key": "v1.key"})),
        ),
        (
            "the same as data",
            user(
                json!({"token": "", "client-certificate-data": base64(home.read("v1.crt")), "client-key-data": base64(home.read("v1.key"))}),
            ),
        ),
        ("a token file", user(json!({"token": "", "tokenFile": "token"}))),
        ("a plugin's token", user(laptop.plugin("token.sh", json!({"token": "admin"})))),
        ("a plugin's certificate", user(laptop.plugin("certificate.sh", v1))),
        (
            "a plugin that is not needed",
            user(
                json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "absent"}}),
            ),
        ),
        (
            "impersonation",
            user(
                json!({"as": "ann", "as-groups": ["system:masters"], "as-user-extra": {"a/b": ["c"]}}),
            ),
        ),
        ("the same by flags", flags("--as ann --as-group dev --as-group system:masters")),
        ("no time limit", flags("--request-timeout 0")),
        ("a bare number", flags("--request-timeout 30")),
    ];
    laptop.assert_both_connect(cases);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn the_guard_chooses_and_uses_a_proxy_as_kubectl_does() {
    let laptop = Laptop::new();
    let port = laptop.cluster.address.port();
    let tunnel = Tunnel::to(laptop.cluster.address);
    let secure = Tunnel::behind_tls(laptop.cluster.address, &laptop.cluster.ca);
    let dead = format!("http://{}", free_address());
    let proxy = format!("http://ann:p%40ss@{}", tunnel.address);
    // Only a proxy can reach this name.
    let remote = || laptop.via_host("apiserver.invalid");
    // This is the local machine, but Go does not count it as loopback.
    let direct = || laptop.via_host("0.0.0.0");
    let by_proxy_url = |url: &str| {
        let mut case = remote();
        case.cluster["proxy-url"] = url.into();
        case
    };
    let cases = [
        ("loopback takes no proxy", Case::default().env("HTTPS_PROXY", &dead)),
        ("a proxy with a password", remote().env("HTTPS_PROXY", &proxy)),
        ("one with no scheme", remote().env("https_proxy", &proxy["http://".len()..])),
        ("a malformed CIDR", remote().env("HTTPS_PROXY", &proxy).env("NO_PROXY", "10.0.0.0/33,,")),
        ("a CIDR", direct().env("HTTPS_PROXY", &dead).env("NO_PROXY", "10.0.0.0/33, 0.0.0.0/8")),
        (
            "a host and port",
            direct().env("HTTPS_PROXY", &dead).env("no_proxy", format!("0.0.0.0:{port}")),
        ),
        ("proxy-url", by_proxy_url(&proxy).env("NO_PROXY", "*")),
        ("a proxy behind TLS", by_proxy_url(&format!("https://ann:p%40ss@{}", secure.address))),
        ("SOCKS", by_proxy_url(&format!("socks5://{}", tunnel.address))),
    ];
    laptop.assert_both_connect(cases);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn the_guard_retries_a_busy_apiserver_until_the_request_timeout() {
    let laptop = Laptop::new();
    let valve = Valve::before(&laptop.cluster, "");
    valve.allow(usize::MAX);
    let calls = AtomicUsize::new(0);
    valve.refuse(move |_| calls.fetch_add(1, Ordering::Relaxed).is_multiple_of(3).then_some(429));
    let busy = server(json!({"server": format!("https://{}", valve.address)}));
    laptop.kubectl(&busy).success();
    laptop.run(&busy, BINARY, "rescue hook").success();
    valve.refuse(|_| Some(429));
    laptop.guard(&Case { flags: "--request-timeout 2s", ..busy }).failure(&["no answer within 2s"]);
}

#[test]
#[ignore = "needs kube-apiserver, kubectl and openssl: run `make test`"]
fn where_kubectl_fails_the_guard_names_the_cause_and_no_secret() {
    // kubectl reads its client certificate only when the apiserver asks for one.
    let laptop = Laptop::with_trusted_certificate();
    let home = &laptop.home;
    let port = laptop.cluster.address.port();
    let tunnel = Tunnel::to(laptop.cluster.address);
    let remote = || laptop.via_host("apiserver.invalid");
    home.write("token", "admin\n");
    for (case, cause) in [
        (server(json!({"server": format!("127.0.0.1:{port}")})), "HTTP request to an HTTPS server"),
        (server(json!({"server": "ftp://a"})), "is not a URL"),
        (server(json!({"certificate-authority": "clients.crt"})), "certificate is not trusted"),
        (server(json!({"certificate-authority": "token"})), "holds no PEM certificate"),
        (
            remote().env("HTTPS_PROXY", format!("http://ann:SECRET@{}", tunnel.address)),
            "proxy authorization",
        ),
        (user(json!({"token": "SECRET\nx"})), "line break"),
        (
            user(json!({"client-certificate": "v1.crt", "client-key": "clients.key"})),
            "does not match",
        ),
        (
            user(
                json!({"token": "", "exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "absent", "installHint": "get it"}}),
            ),
            "get it",
        ),
        (user(laptop.plugin("garbage.sh", json!("SECRET"))), "printed no ExecCredential"),
        (
            laptop.listing(&home.write("broken", "users: [{user: {token: SECRET")),
            "broken is not a valid kubeconfig, at line 1",
        ),
        (flags("--context absent"), "no context \"absent\""),
        (flags("--as ann"), "User \"ann\" cannot"),
        (flags("--as-group system:masters"), "add --as"),
    ] {
        assert_ne!(laptop.kubectl(&case).code, 0, "{cause}");
        let said = laptop.guard(&case).failure(&[cause]).stderr;
        assert!(!said.contains("SECRET") && !said.contains("panicked"), "{said}");
    }
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn as_a_plugin_it_logs_in_once_and_suggests_itself_by_that_name() {
    let mut laptop = Laptop::new();
    laptop.webhook.inject(Fault::Refused);
    std::os::unix::fs::symlink(BINARY, laptop.home.path("kubectl-webhook_guard")).unwrap();
    let soon = jiff::Timestamp::now() + std::time::Duration::from_secs(55);
    let case =
        user(laptop.plugin("login.sh", json!({"token": "admin", "expirationTimestamp": soon})))
            .env("PATH", format!("{}:{}", laptop.home.path(""), std::env::var("PATH").unwrap()));
    let plugin = |words: &str| laptop.run(&case, "kubectl", &format!("webhook-guard {words}"));

    let said = plugin("rescue --broken --as ann --as-group system:masters").success().stdout;
    assert_has(
        &said,
        &["To undo: kubectl webhook-guard rescue --undo hook --as ann --as-group system:masters"],
    );
    assert_eq!(laptop.home.read("runs").lines().count(), 1);
    assert_has(&laptop.home.read("runs"), &["\"interactive\":false", "certificate-authority-data"]);
    assert_has(&plugin("doctor -o json").stdout, &["kubectl webhook-guard rescue --undo hook"]);
    let help = plugin("status --help").success().stdout;
    assert_has(
        &help,
        &[
            "Usage: kubectl webhook-guard status",
            "  kubectl webhook-guard status --cluster",
            " -- webhook-guard status",
        ],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_guard_whose_token_is_refused_runs_the_exec_plugin_again() {
    let laptop = Laptop::new();
    let case = user(laptop.plugin("login.sh", json!({"token": "revoked"})));
    laptop.guard(&case).failure(&["does not accept these credentials"]);
    assert_eq!(laptop.home.read("runs").lines().count(), 1);

    let mut setup = Setup::new()
        .with(json!({"cluster": {"protect": [{"name": "hook", "mode": "observe"}]}}))
        .kubeconfig(&laptop.home.path("config"));
    setup.prelude = format!("export HOME='{}'", laptop.home.path(""));
    let guard = setup.spawn();
    wait_until("it is refused", || guard.process.log().contains("does not accept"));
    // By a rename, since the plugin may be running.
    laptop.plugin("renewed.sh", json!({"token": "admin"}));
    std::fs::rename(laptop.home.path("renewed.sh"), laptop.home.path("login.sh")).unwrap();
    guard.await_ready();
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_exec_plugin_runs_only_where_kuberc_allows_it() {
    let laptop = Laptop::new();
    let case = || user(laptop.plugin("login.sh", json!({"token": "admin"})));
    let head =
        "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\ncredentialPluginPolicy:";
    let listing = |key: &str, command: &str| {
        format!("{head} Allowlist\ncredentialPluginAllowlist:\n  - {key}: {command}\n")
    };
    let deny = format!("{head} DenyAll\n");
    let windows = format!("\u{feff}{}", deny.replace('\n', "\r\n"));
    let newer_first =
        format!("apiVersion: kubectl.config.k8s.io/v9\nkind: Preference\n---\n{deny}");
    std::fs::create_dir(laptop.home.path(".kube")).unwrap();
    let path = format!("{}:{}", laptop.home.path(""), std::env::var("PATH").unwrap());
    for (kuberc, case, refusal) in [
        (deny.clone(), case(), Some("DenyAll")),
        (windows, case(), Some("DenyAll")),
        (newer_first, case(), Some("DenyAll")),
        (String::new(), case().env("KUBERC", laptop.home.write("other", &deny)), Some("DenyAll")),
        (String::new(), case().env("KUBERC", "/nonexistent"), Some("cannot be read")),
        (listing("command", "/bin/sh"), case(), Some("credentialPluginAllowlist")),
        (format!("{head} denyall"), case(), Some("unknown")),
        (format!("{head} [\n"), case(), Some("is not valid")),
        (deny.clone(), case().env("KUBERC", "off"), None),
        (deny.clone(), case().env("KUBECTL_KUBERC", "false"), None),
        (deny, Case::default(), None),
        (String::new(), case(), None),
        (format!("{head} AllowAll\naliases: [{{name: a, command: get}}]"), case(), None),
        (listing("command", &laptop.home.path("login.sh")), case(), None),
        (listing("name", "login.sh"), case().env("PATH", &path), None),
    ] {
        laptop.home.write(".kube/kuberc", &kuberc);
        laptop.home.write("runs", "");
        let output = laptop.guard(&case);
        assert_eq!(output.code, if refusal.is_some() { 2 } else { 0 }, "{kuberc}: {output:?}");
        if let Some(why) = refusal {
            assert_has(&output.stderr, &["login.sh was not run", why]);
            assert_eq!(laptop.home.read("runs"), "", "{kuberc}");
        }
    }
}
