//! Adds the limbs of each value to their sums. After a guess, it also checks the values and the indices.

use ulpine_kernel::prelude::*;

use super::{Findings, Form, Job, Place, THREADS, Watch};
use crate::device::KernelSpec;

/// How many bits a guess leaves for values above the sample's.
const HEADROOM: u32 = 4;
/// No key of a sum is this.
const UNCLAIMED: u32 = u32::MAX;

/// A block's own sums, for the first key to claim each slot. Those are the popular ones, whose atomics would queue.
#[derive(Clone, Copy)]
pub(super) struct Table {
    job: Job,
    tags: Shared<u32>,
    /// The low and the high words of each limb apart, since only 32-bit atomics are quick in shared memory.
    words: Shared<u32>,
    /// How many there is room for, and how many are used; both powers of two.
    room: u32,
    slots: Val<u32>,
}

impl Table {
    pub(super) fn room(form: Form, target: &Target) -> u32 {
        1 << ((target.shared_bytes - 1024) / (4 + 8 * form.limbs())).ilog2()
    }

    fn declare(job: Job) -> Table {
        let room = Table::room(job.form, target());
        let (tags, words) = (shared_array("tags", room), shared_array("words", 2 * job.form.limbs() * room));
        Table { job, tags, words, room, slots: param("slots") }
    }

    fn halves(self, limb: u32, slot: Val<u32>) -> [Shared<u32>; 2] {
        [2 * limb, 2 * limb + 1].map(|array| self.words.at(slot).plus(array * self.room))
    }

    fn for_own_slots(self, visit: impl FnOnce(Val<u32>)) {
        range(thread_index(), self.slots).step_by(THREADS).run(visit);
    }

    fn clear(self) {
        self.for_own_slots(|slot| {
            self.tags.at(slot).store(UNCLAIMED);
            (0..self.job.form.limbs()).flat_map(|limb| self.halves(limb, slot)).for_each(|half| half.store(0));
        });
    }

    /// Adds a scaled value to the sum of `key`, here or in device memory.
    fn add(self, key: Val<u32>, mut rest: Val<Untyped>) {
        let (form, slot) = (self.job.form, key & (self.slots - 1));
        let tag = self.tags.at(slot).compare_exchange(UNCLAIMED, key);
        let is_here = tag.eq(UNCLAIMED) | tag.eq(key);
        for limb in 0..form.limbs() {
            let whole = rest.trunc();
            when(whole.ne(constant_of(form.float(), 0)), || {
                let digit = whole.cast::<i64>().cast::<u64>();
                let add_here = || {
                    let ([low, high], part) = (self.halves(limb, slot), digit.cast::<u32>());
                    let carries = (low.atomic_add(part) + part).lt(part);
                    high.atomic_add((digit >> 32).cast::<u32>() + carries.cast::<u32>());
                };
                if_else(is_here, add_here, || _ = self.job.sum(limb, key).atomic_add(digit));
            });
            rest = (rest - whole) * form.power(self.job.limb_bits + form.bias());
        }
    }

    fn flush(self) {
        self.for_own_slots(|slot| {
            let key = self.tags.at(slot).load();
            for limb in 0..self.job.form.limbs() {
                let [low, high] = self.halves(limb, slot).map(|half| half.load().cast::<u64>());
                let sum = (high << 32) | low;
                when(sum.ne(0), || _ = self.job.sum(limb, key).atomic_add(sum));
            }
        });
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Add(pub Form);

impl KernelSpec for Add {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        let form = self.0;
        build("index_add_exact", target, Block::of(THREADS), || {
            let (job, mailbox, window) = (Job::declare(form), pointer_param("mailbox"), param::<u32>("window"));
            let table = Table::declare(job);
            table.clear();
            await_previous_kernel();
            release_next_kernel();

            let surveyed = thread_index().lt(grid_blocks());
            let word = job.findings.at(thread_index() + 1).load_if(surveyed, 0, Access::Plain);
            let found = Findings::of(word).merged();
            if !form.guesses {
                job.findings.store_if((block_index() | thread_index()).eq(0), found.word());
                return_if(job.refuses(found));
            }
            let top = if form.guesses { (found.top + HEADROOM).min(form.highest_finite()) } else { found.top };
            let (scale, watch) = (form.power(job.scale(top)), Watch::new(job, top));
            range(0, job.keys).step_by(window).run(|first_key| {
                job.for_batches(job.share, |places| {
                    let load = |place: &Place| {
                        (job.index(place.row, place.exists, Access::Streaming), job.value(place, Access::Streaming))
                    };
                    let key = |(place, (index, value)): (&Place, (Val<Untyped>, _))| {
                        let mut row = index.cast::<u32>();
                        if form.guesses {
                            watch.value(value);
                            row = select(watch.index(place.row, index), row, 0);
                        }
                        let owner = || job.owners.at(row).load_if(place.exists, 0, Access::Plain);
                        (if form.by_source { owner() } else { row } * job.width + place.column, value)
                    };
                    let loaded = Vec::from_iter(places.iter().map(load));
                    for (key, value) in Vec::from_iter(places.iter().zip(loaded).map(key)) {
                        let scaled = value.cast_to(form.float()) * scale;
                        let counts = (key - first_key).lt(window) & scaled.ne(constant_of(form.float(), 0));
                        when(counts, || table.add(key, scaled));
                    }
                });
            });
            sync_block();
            if form.guesses {
                let word = watch.findings(top).word();
                when(thread_index().eq(0), || {
                    mailbox.at(block_index()).store_vector(&[word], Access::Coherent);
                    // Blocks that pass have the same `top`, so the greatest word is refused if any is.
                    job.findings.atomic_max(word);
                });
            }
            table.flush();
        })
    }
}
