//! The plan that cuts long rows into segments.

use ulpine_kernel::prelude::*;

use super::walk::Tasks;
use super::{Rows, SEGMENT};
use crate::array::RawArray;
use crate::device::{Args, KernelSpec, Queue};
use crate::ops::indices::radix::{self, exclusive_scan_in_warp};
use crate::ops::indices::{self, MAX_BOUND, THREADS, item_index, launch_over, read};
use crate::ops::registry::Listed;
use crate::{Device, Layout, Result};

/// `SEGMENT` to this power exceeds the length of any row.
const LEVELS: usize = 5;
/// The slot of a task whose sum is its whole row's.
pub(super) const NO_SLOT: u32 = u32::MAX;

/// The tasks for the rows that are longer than a segment. Each is four words: start, end, slot and row.
///
/// A task of level 0 sums entries. One of a later level sums the slots that the level before it filled.
#[derive(Clone, Default)]
pub(super) struct Segments {
    /// No level is empty.
    pub levels: Vec<RawArray>,
    pub long_rows: usize,
    /// The other rows as tasks, sorted by length, where that pays.
    short_rows: Option<RawArray>,
    /// The memory that the lists hold on to.
    pub bytes: usize,
}

impl Segments {
    /// A word for the caller, the number of long rows, and the number of tasks in each level.
    pub(super) const REPORT_WORDS: usize = 2 + LEVELS;

    /// Plans, waits, and gives the first word of `report`, whose other words must be 0.
    pub(super) fn plan(device: &Device, queue: &Queue, rows: &Rows, report: &RawArray) -> Result<(Segments, u32)> {
        // A level has a task for each full span of entries, and at most one more for each row that reaches it.
        let spans = |power: usize| rows.entries() / (SEGMENT as usize).pow(power as u32);
        let room: [usize; LEVELS] = std::array::from_fn(|level| spans(level + 1) + spans(level.max(1)));
        let tasks = RawArray::uninit(device, DType::U32, &[room.iter().sum(), 4])?;
        let first_word = |level: usize| 4 * room[..level].iter().sum::<usize>() as i64;

        let mut args = Args::new();
        args.pointer(read(&rows.offsets, device)?).value(rows.count() as u32).pointer(report.address_of(1));
        (0..LEVELS).for_each(|level| _ = args.pointer(tasks.address_of(first_word(level))));
        // SAFETY: the offsets were checked, and each level has room for its tasks.
        unsafe { launch_over(queue, &Cut, rows.count(), &args) }?;

        let report = indices::download(report)?;
        let counts = report[2..].iter().take_while(|count| **count > 0).enumerate();
        let level = |(level, count): (usize, &u32)| {
            Ok(tasks.rearranged(Layout::row_major(&[*count as usize, 4])?, first_word(level)))
        };
        let (levels, long_rows) = (counts.map(level).collect::<Result<_>>()?, report[1] as usize);
        Ok((
            Segments {
                levels,
                long_rows,
                short_rows: None,
                bytes: if long_rows > 0 { 4 * tasks.layout.len() } else { 0 },
            },
            report[0],
        ))
    }

    /// Puts the tasks in the order that suits products with a matrix.
    pub(super) fn ordered(mut self, device: &Device, queue: &Queue, rows: &Rows) -> Result<Segments> {
        // Tasks that all run at once have no order to speak of.
        if self.over_entries(rows).all(|tasks| tasks.spare_room(queue, 8) > 0) {
            return Ok(self);
        }
        let sorted = |tasks: &RawArray, keys: &RawArray, bound: usize| {
            indices::gather(device, tasks, &radix::sort(device, queue, keys, None, bound, None)?.payload)
        };
        // Segments that start at nearby columns gather the same rows of the dense operand, so they run together.
        if let Some(tasks) = self.levels.first_mut() {
            let starts = tasks.rearranged(Layout::new(&tasks.shape()[..1], &[4])?, 0);
            *tasks = sorted(tasks, &indices::gather(device, &rows.indices, &starts)?, MAX_BOUND)?;
            self.bytes += 4 * tasks.layout.len();
        }
        // Under a power law, neighbouring rows share few columns and differ so much in length that most of a warp would
        // idle. With fewer entries, the list would outweigh the matrix.
        let count = rows.count();
        if self.is_skewed(rows) && self.long_rows < count && rows.entries() >= 4 * count && count < 1 << 29 {
            let (tasks, keys) = (RawArray::uninit(device, DType::U32, &[count, 4])?, indices::words(device, count)?);
            let mut args = Args::new();
            args.pointer(read(&rows.offsets, device)?).value(count as u32).pointer(tasks.address).pointer(keys.address);
            // SAFETY: each thread writes the task and the key of one row.
            unsafe { launch_over(queue, &ListRows, count, &args) }?;
            let tasks = sorted(&tasks, &keys, SEGMENT as usize + 2)?;
            self.short_rows = Some(tasks.rearranged(Layout::row_major(&[count - self.long_rows, 4])?, 0));
            self.bytes += 4 * tasks.layout.len();
        }
        Ok(self)
    }

    /// Many long rows are the mark of a power law.
    pub(super) fn is_skewed(&self, rows: &Rows) -> bool {
        self.long_rows * 1000 > rows.count()
    }

    /// The launches that visit every entry once.
    pub(super) fn over_entries<'a>(&'a self, rows: &'a Rows) -> impl Iterator<Item = Tasks<'a>> {
        let in_place = self.long_rows < rows.count() && self.short_rows.is_none();
        let first = Tasks { list: self.levels.first(), offsets: in_place.then_some(&rows.offsets) };
        std::iter::once(first).chain(self.short_rows.as_ref().map(Tasks::listed))
    }
}

/// Makes each row a task, with a key that puts the longest short rows first and the long rows last.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ListRows;

impl KernelSpec for ListRows {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("sparse_list_rows", target, Block::of(THREADS), || {
            let (offsets, rows) = (pointer_param::<u32>("offsets"), param::<u32>("rows"));
            let ([tasks, keys], row) = (["tasks", "keys"].map(pointer_param::<u32>), item_index());
            return_if(row.ge(rows));
            let [start, end] = [row, row + 1].map(|at| offsets.at(at).load());
            tasks.at(row * 4).store_vector(&[start, end, constant(NO_SLOT), row], Access::Plain);
            keys.at(row).store((constant(SEGMENT) - (end - start)).min(SEGMENT + 1));
        })
    }
}

/// Lists the tasks of each long row. Where they land depends on timing, but what each one sums does not.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Cut;

impl KernelSpec for Cut {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("sparse_cut", target, Block::of(THREADS), || {
            let (offsets, rows) = (pointer_param::<u32>("offsets"), param::<u32>("rows"));
            let counts = pointer_param::<u32>("counts");
            let levels = [(); LEVELS].map(|()| pointer_param::<u32>("tasks"));
            let (row, lane) = (item_index(), lane_index());
            let [mut start, end] = [row, row + 1].map(|at| offsets.at(at.min(rows)).load());
            let mut terms = select((end - start).gt(SEGMENT), end - start, 0);
            let long = ballot(terms.gt(0));
            return_if(long.eq(0));
            when(lane.eq(0), || _ = counts.atomic_add(long.count_ones().cast::<u32>()));

            for (level, tasks) in (1u32..).zip(levels) {
                let count = terms.div_ceil(SEGMENT);
                let ((before, total), base) = (exclusive_scan_in_warp(count), Var::new(0u32));
                return_if(total.eq(0));
                when(lane.eq(0), || base.set(counts.plus(level).atomic_add(total)));
                let first = base.get().shuffle(0) + before;

                // The warp lists one row's tasks at a time, since a row can have millions.
                let waiting = Var::new(ballot(count.gt(0)));
                repeat(|| {
                    break_if(waiting.get().eq(0));
                    let owner = waiting.get().trailing_zeros().cast::<u32>();
                    waiting.update(|lanes| lanes & (lanes - 1));
                    let [start, terms, count, first, row] = [start, terms, count, first, row].map(|v| v.shuffle(owner));
                    range(lane, count).step_by(target.lanes).run(|task| {
                        let slot = select(count.eq(1), NO_SLOT, first + task);
                        let words = [start + task * SEGMENT, start + terms.min((task + 1) * SEGMENT), slot, row];
                        tasks.at((first + task) * 4).store_vector(&words, Access::Plain);
                    });
                });
                (start, terms) = (first, select(count.gt(1), count, 0));
            }
        })
    }
}

pub(super) fn kernels(target: &'static Target) -> Vec<Listed> {
    vec![Listed::new("sparse/cut", Cut, target), Listed::new("sparse/list-rows", ListRows, target)]
}
