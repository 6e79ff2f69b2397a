//! The real binary.

use std::io::Write;
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::client::{Client, Reply};
use super::pki::Ca;
use super::webhook::Webhook;
use super::{Folder, Process, free_address, wait_for, wait_until};

/// `make bench` and `.ci/run` name the image's build, so that the tests themselves need no LTO.
pub const BINARY: &str = match option_env!("WEBHOOK_GUARD_BINARY") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_webhook-guard"),
};

pub struct Guard {
    pub process: Process,
    pub folder: Folder,
    pub config: Value,
    pub listen: SocketAddr,
    pub admin: Client,
    /// Of `guard.crt` in the folder.
    pub ca: Ca,
    pub client: Client,
}

/// A guard before it starts. Its folder has `guard.crt`, `guard.key` and `guard-ca.crt`.
pub struct Setup {
    pub folder: Folder,
    pub config: Value,
    pub listen: SocketAddr,
    pub ca: Ca,
    pub binary: String,
    pub args: Vec<String>,
    /// Shell commands to run first in the guard's process, such as `ulimit`.
    pub prelude: String,
    /// The finest by default, so that a leak at any level shows.
    pub log_level: &'static str,
    admin: SocketAddr,
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Setup {
    pub fn new() -> Self {
        let (folder, ca, listen, admin) =
            (Folder::new(), Ca::new("guard-ca"), free_address(), free_address());
        let issued = ca.loopback();
        folder.write("guard.crt", issued.certificate);
        folder.write("guard.key", issued.key);
        folder.write("guard-ca.crt", ca.pem());
        Self {
            folder,
            config: json!({"listen": listen, "admin": admin}),
            listen,
            ca,
            binary: BINARY.into(),
            args: Vec::new(),
            prelude: String::new(),
            log_level: "trace",
            admin,
        }
    }

    /// One static route, `hook`, with quick probes.
    pub fn before(webhook: &Webhook) -> Self {
        let setup = Self::new();
        setup.folder.write("webhook-ca.crt", webhook.ca.pem());
        setup.with(json!({
            "tls": {"cert": "guard.crt", "key": "guard.key"},
            "routes": [{"name": "hook", "backend": {"url": webhook.url(), "ca": "webhook-ca.crt"}, "probe": {"interval": "200ms"}}],
        }))
    }

    /// Merges `keys` into the config, item by item in lists.
    pub fn with(mut self, keys: Value) -> Self {
        merge(&mut self.config, keys);
        self
    }

    pub fn kubeconfig(mut self, path: &str) -> Self {
        self.args.extend(["--kubeconfig".into(), path.into()]);
        self
    }

    pub fn start(self) -> Guard {
        let guard = self.spawn();
        guard.await_ready();
        guard
    }

    /// Keeps a `config.yaml` that the test has written itself.
    pub fn spawn(self) -> Guard {
        let Self { folder, config, listen, ca, binary, args, prelude, log_level, admin } = self;
        if !folder.root().join("config.yaml").exists() {
            folder.write("config.yaml", serde_saphyr::to_string(&config).unwrap());
        }
        let mut command = isolated(Command::new("sh"));
        command.args(["-ec", &format!("{prelude}\nexec \"$0\" \"$@\""), &binary]);
        command
            .args(["serve", "--config", &folder.path("config.yaml")])
            .args(args)
            .env("RUST_LOG", log_level);
        let process = Process::spawn(&mut command, folder.path("guard.log"));
        Guard {
            process,
            folder,
            config,
            listen,
            admin: Client::plain(admin),
            client: Client::tls(listen, &ca.pem()),
            ca,
        }
    }
}

impl Guard {
    pub fn await_ready(&self) {
        wait_until("the guard is ready", || {
            self.admin.send("GET", "/readyz", &[], "").is_ok_and(|reply| reply.is_ok())
        });
    }

    pub fn client_config(&self, path: &str) -> Value {
        json!({"url": format!("https://{}{path}", self.listen), "caBundle": self.ca.base64()})
    }

    #[track_caller]
    pub fn post(&self, review: impl Into<bytes::Bytes>) -> Reply {
        self.client.post("/validate?timeout=10s", review)
    }

    pub fn reconfigure(&mut self, change: impl FnOnce(&mut Value)) {
        change(&mut self.config);
        self.folder.write("config.yaml", serde_saphyr::to_string(&self.config).unwrap());
    }

    pub fn status(&self) -> Value {
        self.admin.get("/status").ok().json()
    }

    pub fn bypasses(&self) -> Vec<Value> {
        self.admin.get("/bypasses").ok().json()["bypasses"].as_array().unwrap().clone()
    }

    pub fn is_healthy(&self) -> bool {
        self.status()["routes"].as_array().unwrap().iter().all(|route| route["healthy"] == true)
    }

    #[track_caller]
    pub fn await_health(&self, is_healthy: bool) {
        wait_until(&format!("healthy is {is_healthy}"), || self.is_healthy() == is_healthy);
    }

    /// The sum over the series of `webhook_guard_{name}` that have every one of `labels`, if any has.
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let text = self.admin.get("/metrics").ok().text();
        let series = text.lines().filter_map(|line| {
            line.strip_prefix("webhook_guard_")?.strip_prefix(name)?.rsplit_once(' ')
        });
        let series = series.filter(|(its, _)| {
            (its.is_empty() || its.starts_with('{'))
                && labels.iter().all(|(key, value)| its.contains(&format!("{key}=\"{value}\"")))
        });
        series.map(|(_, value)| value.parse::<f64>().unwrap()).reduce(|a, b| a + b)
    }

    pub fn count(&self, outcome: &str) -> f64 {
        self.metric("requests_total", &[("outcome", outcome)]).unwrap()
    }

    /// The log lines that hold `text`.
    pub fn lines(&self, text: &str) -> Vec<Value> {
        self.process
            .log()
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n') && line.contains(text))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[track_caller]
    pub fn await_line(&self, text: &str) -> Value {
        wait_for(&format!("the log says {text:?}"), || self.lines(text).pop())
    }

    /// What `webhook-guard status --verbose` prints.
    pub fn status_text(&self) -> String {
        run(&["status", "--verbose", "--admin", &format!("http://{}", self.admin.address)])
            .success()
            .stdout
    }

    /// Everything that the guard shows to anyone but the apiserver.
    pub fn traces(&self) -> String {
        ["/status", "/bypasses", "/metrics"].map(|path| self.admin.get(path).text()).concat()
            + &self.process.log()
            + &self.status_text()
    }
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        Self::from(command.output().unwrap())
    }

    fn from(output: std::process::Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, 0, "{self:?}");
        self
    }

    /// Exit 2, with a message that holds each of `parts`.
    #[track_caller]
    pub fn failure(self, parts: &[&str]) -> Self {
        assert_eq!(self.code, 2, "{self:?}");
        super::assert_has(&self.stderr, parts);
        self
    }
}

/// Finds no cluster unless it is given one.
pub fn command() -> Command {
    isolated(Command::new(BINARY))
}

fn isolated(mut command: Command) -> Command {
    command
        .env("HOME", "/nonexistent")
        .env_remove("KUBECONFIG")
        .env_remove("KUBERNETES_SERVICE_HOST");
    command
}

pub fn run(args: &[&str]) -> Output {
    run_with_input(args, b"")
}

pub fn run_with_input(args: &[&str], input: &[u8]) -> Output {
    let mut child = command()
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _ = child.stdin.take().unwrap().write_all(input);
    Output::from(child.wait_with_output().unwrap())
}

pub fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => from
            .into_iter()
            .for_each(|(key, value)| merge(into.entry(key).or_insert(Value::Null), value)),
        (Value::Array(into), Value::Array(from)) if from.iter().all(Value::is_object) => {
            into.resize(into.len().max(from.len()), Value::Null);
            into.iter_mut().zip(from).for_each(|(into, from)| merge(into, from));
        }
        (into, from) => *into = from,
    }
}
