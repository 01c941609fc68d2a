//! The GPU's scatter of single values into few targets, which needs half of a sort.
//!
//! One radix pass deals the values into buckets of adjacent targets. A warp then adds a chunk of one bucket into bins in
//! shared memory, and a last kernel adds up the chunks. The order follows from the indices and the warp's size alone.

use ulpine_kernel::prelude::*;

use crate::array::RawArray;
use crate::device::{Args, KernelSpec, Queue};
use crate::ops::indices::radix::{
    self, DIGIT_BITS, DIGITS, Pass, exclusive_scan_in_block, highest_lane, lane_mask, lanes_alike,
};
use crate::ops::indices::{THREADS, bisect, item_index, launch_over};
use crate::ops::registry::Listed;
use crate::ops::sparse::{Scaling, sum_type};
use crate::{Device, Result};

/// A bucket has between 2^8 and 2^11 targets.
const BIN_BITS: [u32; 2] = [8, 11];
/// More buckets make the sort's stores short, and more bins make slots large. The buckets get this many bits first.
const BUCKET_BITS: u32 = 7;
/// Loads that a lane has in flight.
const BATCH: u32 = 8;
/// Lanes that share the chunks of one target.
const TEAM: u32 = 4;

/// The bins of one bucket.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Bins {
    dtype: DType,
    bits: u32,
}

/// Where each bucket starts among the sorted values, and where the last ends.
#[derive(Clone, Copy)]
struct Buckets(Shared<u32>, Bins);

impl Buckets {
    fn declare(bins: Bins) -> Buckets {
        let (totals, starts) = (pointer_param::<u32>("totals"), shared_array::<u32>("starts", DIGITS + 1));
        await_previous_kernel();
        let total = totals.at(thread_index()).load();
        starts.at(thread_index() + 1).store(exclusive_scan_in_block(total, THREADS) + total);
        when(thread_index().eq(0), || starts.store(0));
        sync_block();
        Buckets(starts, bins)
    }

    fn start(self, bucket: Val<u32>) -> Val<u32> {
        self.0.at(bucket).load()
    }

    /// A slot holds the bins of the part of a bucket that lies in one chunk; its number is the sum of theirs.
    fn first_slot(self, bucket: Val<u32>) -> Val<u32> {
        self.start(bucket) / self.1.chunk() + bucket
    }
}

/// A lane's value on its way to a bin. Lanes that share a bin first add up among themselves, as a tree.
struct Term {
    bin: Val<u32>,
    /// Whether this lane, the last with its bin, ends with the sum of them all.
    is_last: Val<bool>,
    sum: Var<Untyped>,
    /// The nearest earlier lane whose value is not yet in the sum; all ones if there is none.
    earlier: Var<u32>,
}

impl Term {
    fn new(bin: Val<u32>, value: Val<Untyped>, bits: &[Val<u32>]) -> Term {
        let (lane, alike) = (lane_index(), lanes_alike(bin, bits));
        let earlier = Var::new(highest_lane(alike & lane_mask((constant(1u64) << lane) - 1)));
        Term { bin, is_last: (alike >> lane).eq(lane_mask(constant(1))), sum: Var::new(value), earlier }
    }

    fn is_open(&self) -> Val<bool> {
        self.earlier.get().ne(u32::MAX)
    }

    /// Doubles the number of values in the sum.
    fn double(&self) {
        let (is_open, sum) = (self.is_open(), self.sum.get());
        self.sum.set(select(is_open, sum.shuffle(self.earlier) + sum, sum));
        self.earlier.update(|earlier| select(is_open, earlier.shuffle(earlier), earlier));
    }
}

/// Adds a batch of rows to the warp's bins. The rows double in step, which hides the shuffles' latency.
fn add_to_bins(bins: Shared<Untyped>, terms: &[Term]) {
    repeat(|| {
        terms.iter().for_each(Term::double);
        break_if(!any_lane(terms.iter().fold(constant(false), |any, term| any | term.is_open())));
    });
    for term in terms {
        let bin = bins.at(term.bin);
        when(term.is_last, || bin.store(bin.load() + term.sum));
        sync_warp();
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct FillSlots(Bins);

impl KernelSpec for FillSlots {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        let (dtype, count) = (sum_type(self.0.dtype), self.0.count());
        build("index_add_bins", target, Block::of(THREADS).resident(if dtype == DType::F32 { 4 } else { 2 }), || {
            let (buckets, slots) = (Buckets::declare(self.0), pointer_param_of("slots", dtype));
            let (keys, values) =
                (pointer_param_of("keys", self.0.key_type()), pointer_param_of("values", self.0.dtype));
            // An argument, so that the masks stay opaque: see `lanes_alike`.
            let lowest_bit = param::<u32>("lowest_bit");
            let bits: Vec<_> = (0..self.0.bits).map(|bit| lowest_bit << bit).collect();
            let (lanes, lane, zero) = (target.lanes, lane_index(), constant_of(dtype, 0));
            let bins = shared_array_of("bins", dtype, THREADS / lanes * count).at(warp_index() * count);
            let own_bins = || range(lane, count).step_by(lanes).unroll(8);
            let slot = item_index() / lanes;
            let bucket = bisect(constant(DIGITS), |bucket| buckets.first_slot(bucket + 1).le(slot));
            // The shuffles tell the compiler that the warp's lanes agree, so that it need not allow for divergence.
            let [slot, bucket] = [slot, bucket].map(|value| value.shuffle(0));
            return_if(bucket.eq(DIGITS));
            own_bins().run(|bin| bins.at(bin).store(zero));
            sync_warp();

            let chunk = (slot - bucket) * self.0.chunk();
            let [start, end] = [bucket, bucket + 1].map(|bucket| buckets.start(bucket).shuffle(0));
            let end = end.min(chunk + self.0.chunk());
            range(start.max(chunk), end).step_by(lanes * BATCH).run(|first| {
                let (first, left) = (first + lane, end - (first + lane).min(end));
                let load = |place: u32| {
                    [keys, values].map(|array| {
                        array.at(first).plus(place).load_if(
                            left.gt(place),
                            constant_of(array.dtype(), 0),
                            Access::Streaming,
                        )
                    })
                };
                let term =
                    |[key, value]: [Val<Untyped>; 2]| Term::new(key.cast::<u32>() % count, value.cast_to(dtype), &bits);
                let batch: Vec<_> = (0..BATCH).map(|row| load(row * lanes)).collect();
                add_to_bins(bins, &Vec::from_iter(batch.into_iter().map(term)));
            });
            own_bins().run(|bin| slots.at(slot * count + bin).store(bins.at(bin).load()));
        })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct AddSlots(Bins);

impl KernelSpec for AddSlots {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("index_add_slots", target, Block::of(THREADS), || {
            let (dtype, count) = (sum_type(self.0.dtype), self.0.count());
            let (buckets, slots) = (Buckets::declare(self.0), pointer_param_of("slots", dtype));
            let (out, stride) = (pointer_param_of("target", self.0.dtype), param::<i64>("stride"));
            let (fault, scaling) = (pointer_param::<u32>("fault"), Scaling::declare(dtype));
            return_if(fault.load().ne(0));
            let (row, member, zero) = (item_index() / TEAM, item_index() % TEAM, constant_of(dtype, 0));
            let (bins, sum, end) = (slots.at(row % count), Var::new(zero), buckets.first_slot(row / count + 1));
            range(buckets.first_slot(row / count) + member, end).step_by(TEAM * 2 * BATCH).run(|first| {
                let own = (0..2 * BATCH).map(|i| first + i * TEAM);
                let terms: Vec<_> =
                    own.map(|slot| bins.at(slot * count).load_if(slot.lt(end), zero, Access::Plain)).collect();
                sum.update(|sum| terms.into_iter().fold(sum, |sum, term| sum + term));
            });
            let sum = sum.get().reduce_lanes(TEAM - 1, |a, b| a + b);
            // Only a row that some index names can have a sum, so this also keeps inside the target.
            when(member.eq(0) & sum.ne(zero), || scaling.store(out.at(row.cast::<i64>() * stride), &[sum]));
        })
    }
}

impl Bins {
    /// `None` if `target` has more rows than a digit's worth of buckets can hold.
    pub(super) fn of(queue: &Queue, target: &RawArray) -> Option<Bins> {
        let (chip, key_bits) = (queue.target(), radix::key_bits(target.shape()[0]));
        let room = chip.shared_bytes / 2 / (THREADS / chip.lanes) / sum_type(target.dtype).size() as u32;
        let bits = key_bits.saturating_sub(BUCKET_BITS).max(BIN_BITS[0]).min(BIN_BITS[1].min(room.ilog2()));
        (key_bits <= bits + DIGIT_BITS).then_some(Bins { dtype: target.dtype, bits })
    }

    fn count(self) -> u32 {
        1 << self.bits
    }

    /// Sorted values that one warp takes.
    fn chunk(self) -> u32 {
        (4 * self.count()).max(2048)
    }

    /// The narrowest that holds a bin's number.
    fn key_type(self) -> DType {
        if self.bits <= 8 { DType::U8 } else { DType::U16 }
    }

    /// Scatters the contiguous `source`. If an index is out of range, it is noted in `fault` and nothing is written.
    pub(super) fn run(
        self,
        (device, queue): (&Device, &Queue),
        [target, index, source]: [&RawArray; 3],
        alpha: f64,
        fault: u64,
    ) -> Result<()> {
        let targets = target.shape()[0];
        let digit = self.bits..radix::key_bits(targets).max(self.bits);
        let pass = Pass { bound: targets, digit, fault: Some(fault), key_type: self.key_type() };
        let dealt = radix::deal(device, queue, index, Some(source), pass)?;
        let count = source.layout.len() / self.chunk() as usize + DIGITS as usize;
        let slots = RawArray::uninit(device, sum_type(self.dtype), &[count, self.count() as usize])?;
        let mut fill = Args::new();
        let mut add = fill.pointer(dealt.totals.address).pointer(slots.address).clone();
        fill.pointer(dealt.keys.address).pointer(dealt.payload.address).value(1u32);
        add.pointer(target.address).value(target.layout.strides()[0]).pointer(fault);
        Scaling::push(&mut add, self.dtype, [alpha, 1.0]);
        // SAFETY: there are `count` slots, one for each warp, and only rows that a valid index names are written.
        unsafe {
            launch_over(queue, &FillSlots(self), count * queue.target().lanes as usize, &fill)?;
            launch_over(queue, &AddSlots(self), targets * TEAM as usize, &add)
        }
    }
}

pub(super) fn kernels(target: &'static Target) -> Vec<Listed> {
    vec![
        Listed::new("index-add/bins", FillSlots(Bins { dtype: DType::F32, bits: 8 }), target),
        Listed::new("index-add/many-bins", FillSlots(Bins { dtype: DType::F16, bits: 10 }), target),
        Listed::new("index-add/slots", AddSlots(Bins { dtype: DType::F64, bits: 8 }), target),
    ]
}
