//! Spares a busy connection's task two kinds of wasted turn.
//!
//! A task polls all of its futures whichever was woken, so timers would be looked at for every
//! request. And hyper wakes itself after each chunk of a body, which would send the task to the back
//! of the queue while the rest of that body goes cold.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

/// Polls `future` only once it has been woken, and again at once if it wakes itself.
pub(super) fn when_woken<F: Future>(mut future: Pin<&mut F>) -> impl Future<Output = F::Output> {
    let bell = Arc::new(Bell { state: AtomicU8::new(RUNG), task: AtomicWaker::new() });
    let waker = Waker::from(bell.clone());
    poll_fn(move |cx| {
        bell.task.register(cx.waker());
        if bell.state.load(Acquire) == ASLEEP {
            return Poll::Pending;
        }
        for _ in 0..MAX_TURNS {
            bell.state.swap(POLLING, AcqRel);
            let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
            if polled.is_ready()
                || bell.state.compare_exchange(POLLING, ASLEEP, AcqRel, Acquire).is_ok()
            {
                return polled;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

struct Bell {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(RUNG, AcqRel) == ASLEEP {
            self.task.wake();
        }
    }
}

const ASLEEP: u8 = 0;
const POLLING: u8 = 1;
/// The task is running or already scheduled, so only a ring from `ASLEEP` has to wake it.
const RUNG: u8 = 2;
/// About a megabyte of body, after which other connections get their turn.
const MAX_TURNS: usize = 64;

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
        let (polls, self_wakes, its_waker) = (Cell::new(0), Cell::new(0), RefCell::new(None));
        let inner = pin!(poll_fn(|cx| {
            polls.set(polls.get() + 1);
            its_waker.replace(Some(cx.waker().clone()));
            if self_wakes.get() > 0 {
                self_wakes.set(self_wakes.get() - 1);
                cx.waker().wake_by_ref();
            }
            Poll::<()>::Pending
        }));
        let (mut outer, task) = (pin!(when_woken(inner)), Arc::new(Wakes::default()));
        let mut turn = || {
            let _ = outer.as_mut().poll(&mut Context::from_waker(&task.clone().into()));
            (polls.take(), task.0.swap(0, Relaxed))
        };
        assert_eq!([turn(), turn()], [(1, 0), (0, 0)]);
        self_wakes.set(MAX_TURNS + 2);
        its_waker.take().unwrap().wake();
        assert_eq!([turn(), turn(), turn()], [(MAX_TURNS, 2), (3, 0), (0, 0)]);
    }
}
