//! The walk over rows and segments that SpMM and SDDMM share.

use ulpine_kernel::prelude::*;

use super::SEGMENT;
use super::segments::NO_SLOT;
use crate::array::RawArray;
use crate::device::{Args, Queue};
use crate::ops::indices::read;
use crate::{Device, Result};

/// A segment takes far longer than a typical row, so it starts early by this many blocks on each multiprocessor.
const LEAD: u32 = 32;
/// Threads that keep a multiprocessor busy.
const BUSY_THREADS: u32 = 512;

/// What a kernel's tasks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Work {
    Listed,
    ShortRows,
    Both,
}

/// The tasks of one launch.
#[derive(Clone, Copy)]
pub(super) struct Tasks<'a> {
    /// A list from [`Segments`](super::segments::Segments).
    pub list: Option<&'a RawArray>,
    /// The rows that are not cut, in place.
    pub offsets: Option<&'a RawArray>,
}

impl<'a> Tasks<'a> {
    pub(super) fn listed(list: &'a RawArray) -> Self {
        Tasks { list: Some(list), offsets: None }
    }

    pub(super) fn work(self) -> Work {
        match (self.list, self.offsets) {
            (None, _) => Work::ShortRows,
            (_, None) => Work::Listed,
            _ => Work::Both,
        }
    }

    /// How many are listed, and how many rows there are.
    fn counts(self) -> [usize; 2] {
        [self.list.map_or(0, |list| list.shape()[0]), self.offsets.map_or(0, |offsets| offsets.shape()[0] - 1)]
    }

    /// How many times over the device could run them all at once, with `lanes` for each.
    pub(super) fn spare_room(self, queue: &Queue, lanes: usize) -> usize {
        (queue.info().multiprocessors * BUSY_THREADS) as usize / (self.counts().iter().sum::<usize>() * lanes).max(1)
    }

    /// The arguments that [`Walk::declare`] takes, and the number of chunks that blocks are needed for.
    ///
    /// The list's chunks are spread evenly among the rows'. Segments are sorted by column, so near a diagonal both
    /// kinds gather the same rows of the dense operand at about the same time.
    pub(super) fn args(self, queue: &Queue, device: &Device, walk: Walk) -> Result<(Args, usize)> {
        let mut args = Args::new();
        let counts = self.counts();
        for (array, count) in [self.list, self.offsets].into_iter().zip(counts) {
            args.pointer(array.map_or(Ok(0), |array| read(array, device))?).value(count as u32);
        }
        let [listed, in_place] = counts.map(|count| count.div_ceil((Walk::THREADS / walk.lanes) as usize));
        let share = ((listed as u64) << 32).div_ceil((listed + in_place).max(1) as u64);
        args.value(listed as u32).value(LEAD * queue.info().multiprocessors).value(share);
        Ok((args, listed + in_place))
    }
}

/// How a block's threads share its tasks: a team of adjacent lanes takes each one, a batch of entries at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Walk {
    pub work: Work,
    /// In a team; a power of two.
    pub lanes: u32,
    /// Entries whose loads are in flight together; a power of two.
    pub batch: u32,
}

/// A team's task.
pub(super) struct Task {
    pub start: Val<u32>,
    /// 0 if the team has no task.
    pub terms: Val<u32>,
    pub row: Val<u32>,
    pub exists: Val<bool>,
    /// Where a partial sum goes.
    pub slot: Val<u32>,
}

impl Task {
    /// Whether there is more to add to its sum.
    pub(super) fn is_partial(&self) -> Val<bool> {
        self.slot.ne(NO_SLOT)
    }
}

/// An array with an element for each entry, and what stands in for it past a task's end.
pub(super) type Stream = (Global<Untyped>, Val<Untyped>);

/// The entries that a team has reached.
pub(super) struct Batch {
    walk: Walk,
    /// The first one's position.
    pub first: Val<u32>,
    /// How many the task has from there on; 0 or less in a team that has finished.
    pub left: Val<i32>,
    /// Whether every team of the warp is known to have a whole batch.
    is_full: bool,
    /// For each stream, the elements that this lane has loaded for its team.
    pub held: Vec<Vec<Val<Untyped>>>,
}

impl Batch {
    /// Whether the task has the batch's entry `index`.
    pub(super) fn has(&self, index: u32) -> Val<bool> {
        if self.is_full { constant(true) } else { self.left.gt(index as i32) }
    }

    /// The element of `stream` for the batch's entry `index`. The whole warp must call it.
    pub(super) fn element(&self, stream: usize, index: u32) -> Val<Untyped> {
        let lanes = self.walk.lanes;
        let held = self.held[stream][(index / lanes) as usize];
        if lanes == 1 { held } else { held.shuffle_in_team(index % lanes, lanes) }
    }
}

impl Walk {
    pub(super) const THREADS: u32 = 128;

    /// The thread's place in its team.
    pub(super) fn member(self) -> Val<u32> {
        thread_index() % self.lanes
    }

    /// Declares the first parameters. The result loads the team's task from a given chunk.
    pub(super) fn declare(self) -> impl Fn(Val<u32>) -> Task {
        let [(list, listed), (offsets, rows)] =
            [["list", "listed"], ["offsets", "rows"]].map(|[array, count]| (pointer_param(array), param::<u32>(count)));
        let ([list_chunks, lead], share) = (["list_chunks", "lead"].map(param::<u32>), param::<u64>("share"));
        let listed_before = move |chunk: Val<u32>| {
            (((chunk + lead).cast::<u64>() * share) >> 32).cast::<u32>().min(chunk.min(list_chunks))
        };
        move |chunk| {
            let (is_listed, chunk) = if self.work == Work::Both {
                let before = listed_before(chunk);
                let is_listed = listed_before(chunk + 1).gt(before);
                (is_listed, select(is_listed, before, chunk - before))
            } else {
                (constant(self.work == Work::Listed), chunk)
            };
            let index = chunk * (Self::THREADS / self.lanes) + thread_index() / self.lanes;
            let count = select(is_listed, listed, rows);
            let (at, words) = (index.min(count - 1), [(); 4].map(|()| Var::<u32>::new(0)));
            let set = |found: &[Val<u32>]| words.iter().zip(found).for_each(|(word, found)| word.set(*found));
            if_else(
                is_listed,
                || set(&list.at(at * 4).load_vector(4, Access::Plain)),
                || set(&[offsets.at(at).load(), offsets.at(at).plus(1).load(), constant(NO_SLOT), at]),
            );
            let [start, end, slot, row] = words.map(Var::get);
            let is_blank = end.eq(0) & slot.ne(NO_SLOT);
            let exists = index.lt(count) & (end - start).le(SEGMENT) & !is_blank;
            Task { start, terms: select(exists, end - start, 0), row, exists, slot }
        }
    }

    /// Runs `body` on each batch of `task`, in step with the warp's other teams, loading `streams` a batch ahead.
    pub(super) fn batches(self, task: &Task, streams: &[Stream], body: impl Fn(&Batch)) {
        let own = self.member() % self.batch;
        let load = |first: Val<u32>, left: Val<i32>| -> Vec<Vec<_>> {
            let places = (0..self.batch).step_by(self.lanes as usize);
            let stream = |(array, padding): &Stream| {
                let is_entry = |place| (own + place).cast::<i32>().lt(left);
                let load = |place| array.at(first + own).plus(place).load_if(is_entry(place), *padding, Access::Plain);
                places.clone().map(load).collect()
            };
            streams.iter().map(stream).collect()
        };
        let (first, left) = (Var::new(task.start), Var::new(task.terms.cast::<i32>()));
        let ahead: Vec<Vec<_>> =
            load(first.get(), left.get()).into_iter().map(|held| held.into_iter().map(Var::new).collect()).collect();
        // Whole batches have a loop of their own: without its conditions, it has half the instructions.
        for is_full in [true, false] {
            repeat(|| {
                break_if(if is_full {
                    any_lane(left.get().lt(self.batch as i32))
                } else {
                    !any_lane(left.get().gt(0))
                });
                let held = ahead.iter().map(|held| held.iter().map(|element| element.get()).collect()).collect();
                let batch = Batch { walk: self, first: first.get(), left: left.get(), is_full, held };
                first.set(batch.first + self.batch);
                left.set(batch.left - self.batch as i32);
                let next = load(first.get(), left.get());
                body(&batch);
                ahead.iter().flatten().zip(next.into_iter().flatten()).for_each(|(element, next)| element.set(next));
            });
        }
    }
}
