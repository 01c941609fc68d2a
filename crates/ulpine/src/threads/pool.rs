//! The helper threads of one process.
//!
//! A forked child inherits a pool's bookkeeping but none of its threads. So each process has a pool of its own, and never
//! touches one that it inherited.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::seat::{Seat, current_core};

/// How long a thread polls before it sleeps. Being woken takes as long as a small job, and jobs come in runs.
const POLL: Duration = Duration::from_micros(200);
/// For this much of that time a helper keeps its core. Once another thread has it, the next job waits for that to yield.
const SPIN: Duration = Duration::from_micros(15);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

struct Job {
    /// It lasts only until no offer of the job is open or running.
    work: Work<'static>,
    unfinished: AtomicUsize,
    is_over: AtomicBool,
    caller: Thread,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
pub(super) struct Board {
    /// Jobs that want a helper, with the number that it gets.
    offers: VecDeque<(Arc<Job>, usize)>,
    helpers: usize,
    asleep: usize,
}

#[derive(Default)]
pub(super) struct Pool {
    process: u32,
    board: Mutex<Board>,
    /// How many offers there are, for helpers to poll.
    offered: AtomicUsize,
    /// Where the last job was offered from.
    caller_core: AtomicUsize,
    alarm: Condvar,
}

/// Whether `is_ready` came true within `limit`, with a `pause` between tries.
pub(crate) fn poll(limit: Duration, mut pause: impl FnMut(), is_ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_ready() {
        if start.elapsed() > limit {
            return false;
        }
        pause();
    }
    true
}

impl Pool {
    /// This process's pool, found without a lock: one held during a fork would stay locked in the child for good.
    pub(super) fn current() -> &'static Pool {
        static CURRENT: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        let process = super::process::id();
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some(pool) = unsafe { seen.as_ref() }.filter(|pool| pool.process == process) {
                return pool;
            }
            let fresh = Box::into_raw(Box::new(Pool { process, ..Pool::default() }));
            if CURRENT.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread came first, so this box was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    pub(super) fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `work(0)`, and offers each other number below `workers` to a helper meanwhile. An offer that has not been
    /// taken by then is withdrawn, so a busy machine never makes the caller wait for a thread to start.
    pub(super) fn run(&'static self, workers: usize, work: Work) {
        let job = Arc::new(Job {
            // SAFETY: this function does not return or unwind until every offer is withdrawn or finished.
            work: unsafe { std::mem::transmute::<Work, Work<'static>>(work) },
            unfinished: AtomicUsize::new(workers - 1),
            is_over: AtomicBool::new(false),
            caller: thread::current(),
            panic: Mutex::new(None),
        });
        self.caller_core.store(current_core(), Ordering::Relaxed);
        let mut board = self.board();
        // Where the system refuses more threads, there are just fewer.
        while board.helpers < workers - 1
            && thread::Builder::new().name(format!("ulpine-{}", board.helpers)).spawn(|| self.help()).is_ok()
        {
            board.helpers += 1;
        }
        board.offers.extend((1..workers).map(|worker| (job.clone(), worker)));
        self.offered.store(board.offers.len(), Ordering::Relaxed);
        let (asleep, wanted) = (board.asleep, board.offers.len());
        drop(board);
        match asleep {
            0 => {}
            _ if wanted >= asleep => self.alarm.notify_all(),
            _ => (0..wanted).for_each(|_| self.alarm.notify_one()),
        }

        job.work_as(0);
        let mut board = self.board();
        let before = board.offers.len();
        board.offers.retain(|(other, _)| !Arc::ptr_eq(other, &job));
        self.offered.store(board.offers.len(), Ordering::Relaxed);
        job.unfinished.fetch_sub(before - board.offers.len(), Ordering::Relaxed);
        drop(board);
        let is_finished = || job.unfinished.load(Ordering::Acquire) == 0;
        // Yielding here would hand a whole time slice to any other busy program.
        while !poll(POLL, std::hint::spin_loop, is_finished) {
            thread::park();
        }
        job.is_over.store(true, Ordering::Relaxed);
        if let Some(panic) = job.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            resume_unwind(panic);
        }
    }

    fn help(&self) {
        let mut seat = Seat::default();
        let mut step_aside = || seat.leave(self.caller_core.load(Ordering::Relaxed));
        let is_offered = || self.offered.load(Ordering::Relaxed) > 0;
        loop {
            let give_way = || {
                thread::yield_now();
                step_aside();
            };
            let is_wanted = poll(SPIN, std::hint::spin_loop, is_offered) || poll(POLL - SPIN, give_way, is_offered);
            let mut board = self.board();
            if !is_wanted && board.offers.is_empty() {
                board.asleep += 1;
                board = self.alarm.wait(board).unwrap_or_else(PoisonError::into_inner);
                board.asleep -= 1;
            }
            let offer = board.offers.pop_front();
            self.offered.store(board.offers.len(), Ordering::Relaxed);
            drop(board);
            step_aside();
            let Some((job, worker)) = offer else { continue };
            job.work_as(worker);
            if job.unfinished.fetch_sub(1, Ordering::Release) == 1 {
                job.caller.unpark();
            }
            // The next job cannot come before this one ends, so the time for which the core is kept starts then.
            poll(POLL, std::hint::spin_loop, || job.is_over.load(Ordering::Relaxed) || is_offered());
        }
    }
}

impl Job {
    fn work_as(&self, worker: usize) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.work)(worker))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}
