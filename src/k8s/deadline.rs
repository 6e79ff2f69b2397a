//! Every call gets a deadline: a hung webhook or apiserver must not hang the guard.

use std::cell::Cell;
use std::pin::pin;
use std::sync::OnceLock;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::ApiError;

/// The value of `--request-timeout`, which replaces each call's own deadline.
pub(super) static REQUEST_TIMEOUT: OnceLock<Duration> = OnceLock::new();

tokio::task_local! {
    /// How long the apiserver has asked this call to wait.
    static EXCUSED: Cell<Duration>;
}

pub async fn within<T>(
    seconds: u64,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let started = Instant::now();
    let given = REQUEST_TIMEOUT.get();
    let limit =
        || given.copied().unwrap_or_else(|| Duration::from_secs(seconds) + EXCUSED.with(Cell::get));
    let bounded = async {
        let mut call = pin!(call);
        loop {
            match timeout_at(started + limit(), &mut call).await {
                Ok(result) => return result.map_err(ApiError::from),
                Err(_) if started.elapsed() < limit() => {}
                Err(_) => return Err(ApiError::Away(format!("no answer within {:?}", limit()))),
            }
        }
    };
    EXCUSED.scope(Cell::default(), bounded).await
}

/// Waits, and extends the current call's deadline by the same time.
pub(super) async fn back_off(pause: Duration) {
    let _ = EXCUSED.try_with(|total| total.update(|excused| excused + pause));
    tokio::time::sleep(pause).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_that_the_apiserver_asks_for_moves_the_deadline_and_nothing_else_does() {
        let call = async |work| {
            back_off(Duration::from_secs(20)).await;
            tokio::time::sleep(Duration::from_secs(work)).await;
            Ok(())
        };
        assert_eq!(within(5, call(4)).await, Ok(()));
        assert_eq!(within(5, call(6)).await, Err(ApiError::Away("no answer within 25s".into())));
    }
}
