//! Saves a busy connection two kinds of wasted poll.
//!
//! A task polls all of its futures whichever was woken, so timers would be checked for every request.
//! And hyper wakes itself after each chunk of a body, which would send the task to the back of the
//! queue while the body leaves the CPU's cache. Without this, a 1 MB review over HTTP/1.1 takes 5-10%
//! more CPU.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

/// Polls `future` only once it has been woken, and again at once if it wakes itself.
pub(super) fn poll_on_wake<F: Future>(mut future: Pin<&mut F>) -> impl Future<Output = F::Output> {
    let flag = Arc::new(WakeFlag { state: AtomicU8::new(NOTIFIED), task: AtomicWaker::new() });
    let waker = Waker::from(flag.clone());
    poll_fn(move |cx| {
        flag.task.register(cx.waker());
        if flag.state.load(Acquire) == IDLE {
            return Poll::Pending;
        }
        for _ in 0..MAX_POLLS {
            flag.state.swap(POLLING, AcqRel);
            let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
            if polled.is_ready()
                || flag.state.compare_exchange(POLLING, IDLE, AcqRel, Acquire).is_ok()
            {
                return polled;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

struct WakeFlag {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(NOTIFIED, AcqRel) == IDLE {
            self.task.wake();
        }
    }
}

const IDLE: u8 = 0;
const POLLING: u8 = 1;
/// The task is running or already scheduled, so only a wake from `IDLE` has to wake it.
const NOTIFIED: u8 = 2;
/// About a megabyte of body, after which other connections get to run.
const MAX_POLLS: usize = 64;

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::pin::pin;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn a_future_is_polled_once_for_each_waking_and_may_not_hog_the_thread() {
        let polls = Cell::new(0);
        let self_wakes = Cell::new(0);
        let its_waker = RefCell::new(None);
        let inner = pin!(poll_fn(|cx| {
            polls.set(polls.get() + 1);
            its_waker.replace(Some(cx.waker().clone()));
            if self_wakes.get() > 0 {
                self_wakes.set(self_wakes.get() - 1);
                cx.waker().wake_by_ref();
            }
            Poll::<()>::Pending
        }));
        let mut outer = pin!(poll_on_wake(inner));
        let task = Arc::new(Wakes::default());
        let mut poll = || {
            let _ = outer.as_mut().poll(&mut Context::from_waker(&task.clone().into()));
            (polls.take(), task.0.swap(0, Relaxed))
        };
        assert_eq!([poll(), poll()], [(1, 0), (0, 0)]);
        self_wakes.set(MAX_POLLS + 2);
        its_waker.take().unwrap().wake();
        assert_eq!([poll(), poll(), poll()], [(MAX_POLLS, 2), (3, 0), (0, 0)]);
    }
}
