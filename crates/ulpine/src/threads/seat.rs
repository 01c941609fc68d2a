//! Keeping a helper off its caller's core.
//!
//! Other libraries' threads poll between their jobs, OpenMP's for 200 ms. Linux then sees no idle core, and may leave a
//! helper to take turns with the thread that it should be helping.

cfg_select! {
    target_os = "linux" => {
        use libc::cpu_set_t;

        /// The core that this thread is on, or a number that no core has.
        pub(super) fn current_core() -> usize {
            // SAFETY: it has no preconditions.
            unsafe { libc::sched_getcpu() as usize }
        }

        /// The cores that a thread may run on, where 0 is this one.
        fn allowed(thread: libc::pid_t) -> Option<cpu_set_t> {
            // SAFETY: zeros are an empty set, and the call writes no more than the size that it is given.
            unsafe {
                let mut cores = std::mem::zeroed();
                (libc::sched_getaffinity(thread, size_of::<cpu_set_t>(), &mut cores) == 0).then_some(cores)
            }
        }

        /// The core that a thread has given up, and the cores that it kept.
        #[derive(Default)]
        pub(super) struct Seat(Option<(usize, cpu_set_t)>);

        impl Seat {
            /// If this thread is on `core`, moves it to any other that it was allowed, and keeps it away from there.
            pub(super) fn leave(&mut self, core: usize) {
                if core != current_core() || core >= 8 * size_of::<cpu_set_t>() {
                    return;
                }
                let (Some(mut cores), Some(of_process)) = (allowed(0), allowed(std::process::id() as _)) else { return };
                // SAFETY: both cores' numbers were checked against the size of a set, which the call is given too.
                unsafe {
                    // The user may since have pinned this thread, or the whole process to the very cores that it kept.
                    if let Some((given_up, kept)) = &self.0
                        && libc::CPU_EQUAL(kept, &cores)
                        && libc::CPU_ISSET(*given_up, &of_process)
                    {
                        libc::CPU_SET(*given_up, &mut cores);
                    }
                    libc::CPU_CLR(core, &mut cores);
                    if libc::CPU_COUNT(&cores) > 0 && libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &cores) == 0 {
                        self.0 = Some((core, cores));
                    }
                }
            }
        }

        #[test]
        fn a_thread_gives_up_one_core_at_a_time() {
            // SAFETY: it only reads the set.
            let count = || unsafe { libc::CPU_COUNT(&allowed(0).unwrap()) };
            std::thread::spawn(move || {
                let (mut seat, all) = (Seat::default(), count());
                (0..20).for_each(|_| seat.leave(current_core()));
                assert_eq!(count(), (all - 1).max(1));
                assert!(seat.0.is_none_or(|(given_up, _)| given_up != current_core()));
            })
            .join()
            .unwrap();
        }
    }
    _ => {
        pub(super) fn current_core() -> usize {
            usize::MAX
        }

        #[derive(Default)]
        pub(super) struct Seat(());

        impl Seat {
            pub(super) fn leave(&mut self, _core: usize) {}
        }
    }
}
