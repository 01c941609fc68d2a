//! Rounds each sum that is not zero into the target, unless the scatter was refused.

use ulpine_kernel::prelude::*;

use super::{Findings, Form, Job, Place, THREADS};
use crate::device::KernelSpec;
use crate::ops::sparse::Scaling;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Finish(pub Form);

impl KernelSpec for Finish {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        let form = self.0;
        build("index_add_finish", target, Block::of(THREADS), || {
            let (job, scaling) = (Job::declare(form), Scaling::declare(form.dtype));
            await_previous_kernel();
            release_next_kernel();
            let found = Findings::of(job.findings.load());
            return_if(job.refuses(found));
            let inverse = |biased: Val<u32>| form.power(constant(2 * form.bias()) - biased).cast::<f64>();
            let unscale = inverse(job.scale(found.top));
            let step_down = inverse(job.limb_bits + form.bias());
            job.for_batches(job.share, |places| {
                let sum = |place: &Place| {
                    let key = place.row * job.width + place.column;
                    let digit = |limb| job.sum(limb, key).load_if(place.exists, 0, Access::Streaming).cast::<i64>();
                    let mut digits = Vec::from_iter((0..form.limbs()).map(digit));
                    // Once each is within half a unit of the one above, they cannot cancel after they are rounded.
                    for lower in (1..digits.len()).rev() {
                        let bits = job.limb_bits;
                        let carry = ((digits[lower] >> (bits - 1)) + 1) >> 1;
                        digits[lower] = digits[lower] - (carry << bits);
                        digits[lower - 1] = digits[lower - 1] + carry;
                    }
                    digits
                        .iter()
                        .rev()
                        .fold(constant(0f64), |lower, digit| lower.mul_add(step_down, digit.cast::<f64>()))
                };
                for (place, sum) in places.iter().zip(Vec::from_iter(places.iter().map(sum))) {
                    when(sum.ne(0.0), || {
                        let named = || job.index(place.row, place.exists, Access::Plain).cast::<u32>();
                        let out = job.element(if form.by_source { named() } else { place.row }, place.column);
                        scaling.store(out, &[(sum * unscale).cast_to(form.float())]);
                    });
                }
            });
        })
    }
}
