//! The `dist` build beside nginx and HAProxy, under h2load: interleaved, in one run.
//!
//! `make bench ONLY='end_to_end -- SECTION…'` picks from cpu, latency, bypass,
//! start and scale. `AGAINST=PATH,PATH` puts other builds of the guard in the peers' place.
//! A peer that is not installed is left out, and without h2load a built-in client gives one figure.

#![allow(clippy::unwrap_used, clippy::panic, dead_code)]

mod load;
mod peers;
mod review;
#[path = "../../tests/suite/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use self::load::{Load, Sample};
use self::peers::{Bed, Proxy};

type Section = (&'static str, fn(&Bed));

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let bed = Bed::start();
    if !peers::is_installed("h2load") {
        return without_h2load(&bed);
    }
    let sections: [Section; 5] = [
        ("cpu", cpu),
        ("latency", latency),
        ("bypass", bypass),
        ("start", start),
        ("scale", scale),
    ];
    for (_, section) in sections
        .iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|its| its == name))
    {
        section(&bed);
    }
}

/// Each proxy in turn, round after round, so that a noisy moment falls on all alike.
fn interleave(runs: &[(&Proxy, Load)]) -> Vec<Vec<Sample>> {
    let rounds = std::env::var("ROUNDS").map_or(21, |rounds| rounds.parse().unwrap());
    let mut samples = vec![Vec::new(); runs.len()];
    for is_warm in [false].into_iter().chain(std::iter::repeat_n(true, rounds)) {
        for (samples, (proxy, load)) in samples.iter_mut().zip(runs) {
            let load =
                Load { requests: if is_warm { load.requests } else { load.requests / 4 }, ..*load };
            samples.extend(Some(load.run(proxy)).filter(|_| is_warm));
        }
    }
    samples
}

/// The median, and the same with the range, for printing.
fn spread(values: impl Iterator<Item = f64>) -> (f64, String) {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let median = values[values.len() / 2];
    (median, format!("{median:.1} ({:.1}-{:.1})", values[0], values[values.len() - 1]))
}

/// The median over the rounds, each taken by itself, since the machine's speed drifts between them.
fn ratio(these: &[Sample], those: &[Sample], measure: fn(&Sample) -> f64) -> f64 {
    spread(these.iter().zip(those).map(|(this, that)| measure(this) / measure(that))).0
}

fn cpu(bed: &Bed) {
    println!("\nCPU per review in µs, median (range), and the guard against each peer");
    for (label, bytes, requests) in
        [("4 KB", 4_000, 16_000), ("64 KB", 64_000, 4_000), ("1 MB", 1_000_000, 320)]
    {
        for is_http2 in [false, true] {
            let (proxies, load) =
                (bed.proxies(), Load { bytes, requests, is_http2, ..Load::default() });
            let samples =
                interleave(&proxies.iter().map(|proxy| (proxy, load)).collect::<Vec<_>>());
            let costs: Vec<_> = samples
                .iter()
                .map(|samples| spread(samples.iter().map(|sample| sample.cpu_micros)))
                .collect();
            let cells: Vec<_> = proxies
                .iter()
                .zip(&costs)
                .map(|(proxy, (_, shown))| format!("{} {shown}", proxy.name))
                .collect();
            let against = |peer| ratio(&samples[0], peer, |sample| sample.cpu_micros);
            let ratios: String =
                samples[1..].iter().map(|peer| format!("  {:.2}x", against(peer))).collect();
            println!(
                "  {label:>5} {}: {}{ratios}",
                if is_http2 { "HTTP/2  " } else { "HTTP/1.1" },
                cells.join(", "),
            );
            if bytes == 4_000 {
                let peaks: Vec<_> = proxies
                    .iter()
                    .map(|proxy| format!("{} {:.1}", proxy.name, proxy.process.peak_mib()))
                    .collect();
                println!("        peak memory in MiB: {}", peaks.join(", "));
            }
        }
    }
}

fn latency(bed: &Bed) {
    println!(
        "\nLatency in µs at 1,000 reviews of 4 KB a second, median (range), and what each adds"
    );
    let (proxies, load) = (
        bed.proxies(),
        // One connection. Several would each keep time from their own handshake, and so would
        // arrive together or apart according to how fast a proxy shakes hands.
        Load { requests: 1_500, connections: 1, per_second: Some(1_000), ..Load::default() },
    );
    let direct = Proxy { name: "direct".into(), address: bed.backend, ..bed.guard(json!({})) };
    let all: Vec<_> = [&direct].into_iter().chain(&proxies).collect();
    let samples = interleave(&all.iter().map(|proxy| (*proxy, load)).collect::<Vec<_>>());
    let mut direct = None;
    for (proxy, samples) in all.iter().zip(&samples) {
        let p99s = || samples.iter().map(|sample| sample.p99_micros);
        // A busy host only ever adds latency, so the quieter rounds say the most about a proxy.
        let mut sorted: Vec<_> = p99s().collect();
        sorted.sort_by(f64::total_cmp);
        let quiet = sorted[sorted.len() / 4];
        println!(
            "  {:8} p50 {}, p99 {}, its lower quartile {quiet:.0}  {:+.0}",
            proxy.name,
            spread(samples.iter().map(|sample| sample.median_micros)).1,
            spread(p99s()).1,
            quiet - *direct.get_or_insert(quiet)
        );
    }
}

fn bypass(bed: &Bed) {
    println!("\nOne critical review of 4 KB at a time: median latency, and CPU, in µs");
    let (up, down) = (
        bed.guard(json!({})),
        bed.guard(json!({"routes": [{"backend": {"url": "https://127.0.0.1:1"}}]})),
    );
    let load =
        Load { requests: 4_000, connections: 1, namespace: "kube-system", ..Load::default() };
    for (label, samples) in
        ["proxied ", "bypassed"].iter().zip(interleave(&[(&up, load), (&down, load)]))
    {
        let (latency, cpu) = (
            spread(samples.iter().map(|sample| sample.median_micros)),
            spread(samples.iter().map(|sample| sample.cpu_micros)),
        );
        println!("  {label} {}, CPU {}", latency.1, cpu.1);
    }
}

fn start(bed: &Bed) {
    let start_once = |_| {
        let setup = bed.setup(json!({}));
        let started = Instant::now();
        let guard = setup.spawn();
        while !guard.admin.send("GET", "/readyz", &[], "").is_ok_and(|reply| reply.is_ok()) {
            std::thread::sleep(Duration::from_micros(500));
        }
        started.elapsed().as_secs_f64() * 1e3
    };
    println!("\nStart to ready, in ms: {}", spread((0..15).map(start_once)).1);
}

fn scale(bed: &Bed) {
    println!("\nThe guard's CPU per review in µs, at the usual size and at ten times that");
    let usual = Load { requests: 10_000, ..Load::default() };
    let rules = |count| json!({"critical": {"rules": (0..count).map(|at| json!({"namespaces": [format!("n{at}")]})).collect::<Value>()}});
    let routes = |count| {
        let route = |at| json!({"name": format!("r{at}"), "prefix": format!("/r{at}"), "backend": {"url": format!("https://{}", bed.backend), "ca": "webhook-ca.crt"}});
        let routes: Value = [json!({})].into_iter().chain((1..count).map(route)).collect();
        json!({"routes": routes})
    };
    let sized = |bytes| Load { bytes, requests: 1_000, ..usual };
    for (label, configs, loads) in [
        ("body, 40 and 400 KB", [json!({}), json!({})], [sized(40_000), sized(400_000)]),
        ("rules, 30 and 300", [rules(0), rules(270)], [usual; 2]),
        ("routes, 10 and 100", [routes(10), routes(100)], [usual; 2]),
        (
            "connections, 32 and 320",
            [json!({}), json!({})],
            [
                // As many requests for each handshake.
                Load { requests: 6_400, ..usual },
                Load { connections: 320, requests: 64_000, ..usual },
            ],
        ),
    ] {
        let guards = configs.map(|config| bed.guard(config));
        let samples = interleave(&[(&guards[0], loads[0]), (&guards[1], loads[1])]);
        let cost = |at: usize| spread(samples[at].iter().map(|sample| sample.cpu_micros)).1;
        let growth = ratio(&samples[1], &samples[0], |sample| sample.cpu_micros);
        println!("  {label:24} {} and {}  {growth:.2}x", cost(0), cost(1));
    }
}

fn without_h2load(bed: &Bed) {
    const REQUESTS: u32 = 20_000;
    let (guard, body) =
        (bed.setup(json!({})).start(), bytes::Bytes::from(review::pod("shop", 4_000)));
    let (started, before) = (Instant::now(), guard.process.cpu_time());
    (0..REQUESTS).for_each(|_| drop(guard.post(body.clone()).ok()));
    let cpu = (guard.process.cpu_time() - before) / REQUESTS;
    println!(
        "4 KB reviews, one at a time: {:.0?} each, {cpu:.0?} of the guard's CPU",
        started.elapsed() / REQUESTS
    );
    println!("Install h2load, nginx and haproxy for the comparison.");
}
