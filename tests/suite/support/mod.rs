//! The peers that tests own: certificates, a webhook that can break, the guard's process, a control plane.

pub mod apiserver;
pub mod audit_log;
pub mod client;
mod control_plane;
pub mod guard;
pub mod kopf;
pub mod opa;
pub mod pki;
pub mod protecting;
pub mod replicas;
pub mod review;
pub mod tunnel;
pub mod valve;
pub mod webhook;

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

/// Tests are plain functions; their peers run here.
pub static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
});

/// Generous: it only bounds how long a failing test takes.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        let waited = started.elapsed();
        assert!(waited < PATIENCE, "timed out waiting until {what}");
        // Each poll costs the peers CPU, so a long wait polls less often.
        std::thread::sleep(
            (waited / 20).clamp(Duration::from_millis(25), Duration::from_millis(250)),
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// From below the ephemeral range, so that it is still free when a peer restarts on it.
pub fn free_address() -> SocketAddr {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    static FIRST: LazyLock<u16> = LazyLock::new(|| fastrand::u16(..20_000));
    loop {
        let address = SocketAddr::from((
            [127, 0, 0, 1],
            11_000 + (*FIRST + NEXT.fetch_add(1, Ordering::Relaxed)) % 20_000,
        ));
        if TcpListener::bind(address).is_ok() {
            return address;
        }
    }
}

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> String {
        self.root().join(name).to_str().unwrap().to_owned()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// Updates files as a kubelet updates a volume: a new folder, then one swap of the `..data` link.
    pub fn project(&self, files: &[(&str, &str)]) {
        let version = format!("..{}", fastrand::u64(..));
        std::fs::create_dir(self.path(&version)).unwrap();
        for (name, contents) in files {
            self.write(&format!("{version}/{name}"), contents);
        }
        std::os::unix::fs::symlink(&version, self.path("..data_tmp")).unwrap();
        std::fs::rename(self.path("..data_tmp"), self.path("..data")).unwrap();
        for (name, _) in files.iter().filter(|(name, _)| !self.root().join(name).is_symlink()) {
            std::os::unix::fs::symlink(format!("..data/{name}"), self.path(name)).unwrap();
        }
    }
}

/// A child that is killed when dropped. Its output goes to a file, whose end is shown if the test fails.
pub struct Process {
    pub child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: impl Into<PathBuf>) -> Self {
        let log = log.into();
        let file = std::fs::File::options().create(true).append(true).open(&log).unwrap();
        let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn();
        let program = command.get_program().display();
        Self {
            child: child.unwrap_or_else(|error| {
                panic!("cannot run {program}: {error}; `make test` obtains it")
            }),
            log,
        }
    }

    /// `TERM`, `STOP`, `CONT` or `KILL`.
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.child.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    /// The most memory that it has held so far.
    pub fn peak_mib(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// User and system time of all its threads.
    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn cpu_time(&self) -> Duration {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let read =
            |it: std::fs::DirEntry| std::fs::read_to_string(it.path().join("schedstat")).ok();
        let nanos = |stat: String| stat.split(' ').next().unwrap().parse().unwrap();
        threads.flatten().filter_map(read).map(nanos).map(Duration::from_nanos).sum()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> =
                log.lines().map(|line| &line[..line.floor_char_boundary(400)]).collect();
            eprintln!(
                "--- the end of {}\n{}",
                self.log.display(),
                lines[lines.len().saturating_sub(12)..].join("\n")
            );
        }
    }
}

/// Runs `work` again and again on a thread of its own, beside `main`, and returns how often it ran.
pub fn under_traffic(work: impl Fn() + Sync, main: impl FnOnce()) -> usize {
    struct Stop<'a>(&'a std::sync::atomic::AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = false.into();
    std::thread::scope(|scope| {
        let stop = Stop(&stopped);
        let traffic =
            scope.spawn(|| (1..).find(|_| (work(), stopped.load(Ordering::Relaxed)).1).unwrap());
        main();
        drop(stop);
        traffic.join().unwrap()
    })
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

/// On one line, however it was wrapped.
pub fn flowed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
