//! The worst day's load. Each test is seeded by `SEED`; `make soak` sets `SOAK_SECONDS` for the long form.

mod chaos;
mod differential;
mod gate;
mod standby;
mod starved;
mod tenant;
mod way_out;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Every test's peers share one runtime. A siege holds that up for seconds, which a paced load cannot bear.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn rng() -> fastrand::Rng {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// How long to keep a load up: `short` seconds, or under `make soak` this share of its time.
fn duration(short: u64, share: f64) -> Duration {
    std::env::var("SOAK_SECONDS").map_or(Duration::from_secs(short), |long| {
        Duration::from_secs_f64(long.parse::<f64>().unwrap() * share)
    })
}
