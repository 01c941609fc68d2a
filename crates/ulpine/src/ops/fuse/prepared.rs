//! A call whose checks and choices are kept, for later calls on arrays that are laid out alike.

use std::ops::Range;
use std::sync::Arc;

use super::gpu::Schedule;
use super::plan::{Plan, Source};
use crate::array::RawArray;
use crate::device::Queue;
use crate::{DType, Result};

/// From [`Bound::prepare`](super::Bound::prepare): a call's kernels, ready to be launched on other arrays and numbers.
///
/// A later call is described by words: one for each argument, and then one for each output. An array's is its address,
/// and a number's is its [bits](crate::expr::Number::bits). An array of no axes on the host counts as a number.
pub struct Prepared {
    plan: Arc<Plan>,
    schedule: Schedule,
    /// Each pair of an output and an array before it.
    neighbours: Vec<Neighbours>,
}

struct Neighbours {
    words: [usize; 2],
    /// The distances in bytes from the first's address to the second's at which their extents meet.
    meeting: Range<i64>,
    /// Whether the output may be the other array itself.
    may_coincide: bool,
}

impl Prepared {
    /// Only the remainder of an address by this many bytes decides which kernels it gets.
    pub const ALIGNMENT: u64 = crate::simd::LINE_BYTES as u64;

    /// `arrays` has an entry for each word.
    pub(super) fn new(plan: Arc<Plan>, schedule: Schedule, arrays: &[Option<&RawArray>]) -> Prepared {
        let inputs = plan.by_value.len();
        let bytes = |span: Range<i64>, dtype: DType| [span.start, span.end].map(|end| end * dtype.size() as i64);
        let pair = |words: [usize; 2]| {
            let (other, out) = arrays[words[0]].zip(arrays[words[1]])?;
            let [theirs, ours] = [other, out].map(|array| bytes(array.layout.span(), array.dtype));
            let may_coincide = words[0] < inputs && plan.may_update_in_place(words[1] - inputs, out, other);
            Some(Neighbours { words, meeting: theirs[0] - ours[1] + 1..theirs[1] - ours[0], may_coincide })
        };
        let pairs = (inputs..arrays.len()).flat_map(|out| (0..out).map(move |other| [other, out]));
        Prepared { neighbours: pairs.filter_map(pair).collect(), plan, schedule }
    }

    /// The type and shape of each output.
    pub fn results(&self) -> impl ExactSizeIterator<Item = (DType, &[usize])> {
        self.plan.results()
    }

    /// Whether no output shares memory with another array, except where it may update that in place.
    pub fn is_separate(&self, words: &[u64]) -> bool {
        self.neighbours.iter().all(|Neighbours { words: [other, out], meeting, may_coincide }| {
            let distance = words[*out].wrapping_sub(words[*other]) as i64;
            !meeting.contains(&distance) || (distance == 0 && *may_coincide)
        })
    }

    /// Queues the work.
    ///
    /// # Safety
    /// `queue` is of the first call's GPU, and the words [are separate](Self::is_separate). Each array is valid for work
    /// on its stream, with the first call's type, layout and remainder by [`ALIGNMENT`](Self::ALIGNMENT).
    pub unsafe fn run(&self, queue: &Queue, words: &[u64]) -> Result<()> {
        let stage = &self.plan.stages[0];
        let address = |slot: usize| match stage.slots[slot].source {
            Source::Input(index) => words[index],
            Source::Output(index) => words[self.plan.by_value.len() + index],
            _ => 0,
        };
        // SAFETY: the caller's promise.
        unsafe { self.schedule.run(queue, address, |index| stage.scalars[index].bits(|input| words[input])) }
    }
}
