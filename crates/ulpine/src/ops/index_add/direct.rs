//! The GPU's scatter of few sources, in one launch: it would take longer to start a sort's kernels than to run them.
//!
//! A block owns a few targets and a warp's width of columns, and reads every index. Each warp adds the sources in its
//! share of the positions to sums of its own, and those are then added in order. So the order follows from the number
//! of sources and the warp's size alone.

use ulpine_kernel::prelude::*;

use crate::Result;
use crate::array::RawArray;
use crate::device::{Args, Grid, KernelSpec, Queue};
use crate::ops::indices::radix::lane_mask;
use crate::ops::indices::widened;
use crate::ops::registry::Listed;
use crate::ops::sparse::{Scaling, sum_type};

const THREADS: u32 = 512;
/// One block adds all the sources of a target, so with more a popular one would take longer than a sort.
const MAX_SOURCES: usize = 1 << 13;
/// The most indices that the blocks of one multiprocessor read, with [`BLOCK_COST`] for starting each.
const MAX_READS: usize = 1 << 16;
const BLOCK_COST: usize = 2048;
/// Indices, and then sources, that a lane has in flight.
const BATCH: u32 = 8;
/// The shared memory for a block's sums.
const SUM_BYTES: u32 = 32 << 10;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Direct {
    dtype: DType,
    index: DType,
}

/// The most targets of one block.
fn most_owned(dtype: DType) -> u32 {
    SUM_BYTES / THREADS / sum_type(dtype).size() as u32
}

/// Declares a matrix with any strides, and gives the address of an element.
fn declare_matrix(name: &'static str, dtype: DType) -> impl Fn(Val<u32>, Val<u32>) -> Global<Untyped> {
    let (start, strides) = (pointer_param_of(name, dtype), ["row_stride", "column_stride"].map(param::<i64>));
    move |row, column| start.at(column.cast::<i64>() * strides[1]).at(row.cast::<i64>() * strides[0])
}

impl KernelSpec for Direct {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("index_add_direct", target, Block::of(THREADS).resident(2), || {
            let [out, source] = ["target", "source"].map(|name| declare_matrix(name, self.dtype));
            let (index, stride) = (pointer_param_of("index", self.index), param::<i64>("stride"));
            let [len, targets, width, owned, panels] = ["len", "targets", "width", "owned", "panels"].map(param::<u32>);
            let (fault, scaling) = (pointer_param::<u32>("fault"), Scaling::declare(self.dtype));
            let (lanes, lane, most, zero) =
                (target.lanes, lane_index(), most_owned(self.dtype), constant_of(sum_type(self.dtype), 0));
            let (warps, first_target) = (THREADS / lanes, block_index() / panels * owned);
            let column = block_index() % panels * lanes + lane;
            let sums = shared_array_of("sums", zero.dtype(), most * THREADS);
            // Each is a position times `most`, plus its target's place in the block.
            let found = shared_array::<u32>("found", BATCH * THREADS).at(warp_index() * (BATCH * lanes));
            let first_faults = shared_array::<u32>("first faults", warps);
            let own_sum = |place: Val<u32>| sums.at(place * THREADS + thread_index());
            for_range(0, owned, |place| own_sum(place).store(zero));
            await_previous_kernel();

            let (share, first_fault) = (len.div_ceil(THREADS) * lanes, Var::new(u32::MAX));
            let (end, earlier) = ((warp_index() * share + share).min(len), lane_mask((constant(1u64) << lane) - 1));
            range(warp_index() * share, end).step_by(BATCH * lanes).run(|first| {
                let positions = (0..BATCH).map(|row| first + row * lanes + lane);
                let load = |at: Val<u32>| (at, index.at(at.min(end - 1).cast::<i64>() * stride).load());
                let mut count = constant(0u32);
                for (position, key) in Vec::from_iter(positions.map(load)) {
                    let (is_valid, place) = (widened(key).lt(targets.cast::<u64>()), key.cast::<u32>() - first_target);
                    first_fault.update(|first| first.min(select(is_valid, u32::MAX, position)));
                    let is_own = position.lt(end) & place.lt(owned);
                    let owners = lane_mask(ballot(is_own));
                    found
                        .at(count + (owners & earlier).count_ones().cast::<u32>())
                        .store_if(is_own, position * most + place);
                    count = count + owners.count_ones().cast::<u32>();
                }
                sync_warp();
                range(0, count).step_by(BATCH).run(|first| {
                    let load = |i: u32| {
                        let word = found.at((first + i).min(count - 1)).load();
                        let is_term = (first + i).lt(count) & column.lt(width);
                        (
                            word % most,
                            source(word / most, column).load_if(is_term, constant_of(self.dtype, 0), Access::Plain),
                        )
                    };
                    for (place, term) in Vec::from_iter((0..BATCH).map(load)) {
                        own_sum(place).store(own_sum(place).load() + term.cast_to(zero.dtype()));
                    }
                });
                sync_warp();
            });
            first_faults.at(warp_index()).store_if(lane.eq(0), first_fault.get().reduce_lanes(lanes - 1, Val::min));
            sync_block();

            let first_fault =
                (0..warps).fold(constant(u32::MAX), |first, warp| first.min(first_faults.plus(warp).load()));
            fault.store_if((block_index() | thread_index()).eq(0), !first_fault);
            return_if(first_fault.ne(u32::MAX));
            range(warp_index(), owned).step_by(warps).run(|place| {
                let terms = (0..warps).map(|warp| sums.at(place * THREADS + lane).plus(warp * lanes).load());
                let sum = terms.fold(zero, |sum, term| sum + term);
                // Only an element that some index names can have a sum, so this also keeps inside the target.
                when(sum.ne(zero), || scaling.store(out(first_target + place, column), &[sum]));
            });
        })
    }
}

/// How a scatter that is small enough is shared among blocks.
pub(super) struct Split {
    /// The targets of each.
    owned: usize,
    panels: usize,
    blocks: usize,
}

impl Split {
    /// For a `target` and a `source` of any rank.
    pub(super) fn of(queue: &Queue, target: &RawArray, source: &RawArray) -> Option<Split> {
        let ([targets, sources], chip) = ([target, source].map(|array| array.shape()[0]), queue.target());
        if sources > MAX_SOURCES || source.layout.is_empty() || targets == 0 {
            return None;
        }
        let (panels, multiprocessors) =
            ((source.layout.len() / sources).div_ceil(chip.lanes as usize), chip.multiprocessors as usize);
        let owned = (targets * panels).div_ceil(2 * multiprocessors).min(most_owned(target.dtype) as usize);
        let blocks = targets.div_ceil(owned) * panels;
        (blocks <= MAX_READS * multiprocessors / (sources + BLOCK_COST)).then_some(Split { owned, panels, blocks })
    }

    /// Scatters one matrix into another, and sets `fault`. If an index is out of range, nothing else is written.
    pub(super) fn run(
        self,
        queue: &Queue,
        [target, index, source]: [&RawArray; 3],
        alpha: f64,
        fault: u64,
    ) -> Result<()> {
        let mut args = Args::new();
        for matrix in [target, source] {
            args.pointer(matrix.address).value(matrix.layout.strides()[0]).value(matrix.layout.strides()[1]);
        }
        args.pointer(index.address).value(index.layout.strides()[0]);
        for size in [source.shape()[0], target.shape()[0], target.shape()[1], self.owned, self.panels] {
            args.value(size as u32);
        }
        Scaling::push(args.pointer(fault), target.dtype, [alpha, 1.0]);
        // SAFETY: each block checks every index before it writes, and each element of `target` has one block.
        unsafe { queue.launch(&Direct { dtype: target.dtype, index: index.dtype }, Grid::of(self.blocks), &args) }
    }
}

pub(super) fn kernels(target: &'static Target) -> Vec<Listed> {
    vec![Listed::new("index-add/direct", Direct { dtype: DType::F16, index: DType::I64 }, target)]
}
