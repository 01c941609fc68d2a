//! Finds where the point goes, clears the sums and, unless it only guesses, checks the indices.

use ulpine_kernel::prelude::*;

use super::{BATCH, Form, Job, SAMPLE, THREADS, Watch};
use crate::device::KernelSpec;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Survey(pub Form);

impl KernelSpec for Survey {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        let form = self.0;
        build("index_add_survey", target, Block::of(THREADS), || {
            let job = Job::declare(form);
            let (mailbox, sources) = (pointer_param("mailbox"), param::<u32>("sources"));
            let (item, items) = (block_index() * THREADS + thread_index(), grid_blocks() * THREADS);
            await_previous_kernel();
            release_next_kernel();

            // With `top` no lower than this, the scale is finite.
            let watch = Watch::new(job, job.limb_bits);
            if !form.guesses {
                range(item, sources).step_by(items * BATCH).run(|first| {
                    let load = |at: Val<u32>| (at, job.index(at, at.lt(sources), Access::Plain));
                    for (position, index) in Vec::from_iter((0..BATCH).map(|i| load(first + items * i))) {
                        let is_valid = watch.index(position, index);
                        if form.by_source {
                            // Any one of the target's sources will do.
                            let owner = job.owners.at(index.cast::<u32>());
                            when(is_valid & position.lt(sources), || owner.store_vector(&[position], Access::Coherent));
                        }
                    }
                });
            }
            job.for_batches(if form.guesses { job.share.min(SAMPLE) } else { job.share }, |places| {
                let values = Vec::from_iter(places.iter().map(|place| job.value(place, Access::Plain)));
                values.into_iter().for_each(|value| watch.value(value));
            });
            let word = watch.findings(constant(form.highest_finite())).word();
            when(thread_index().eq(0), || {
                if !form.guesses {
                    mailbox.at(block_index()).store_vector(&[word], Access::Coherent);
                }
                job.findings.at(block_index() + 1).store(word);
            });
            job.findings.store_if(item.eq(0), 0);
            let zeros = [constant(0u64); 2];
            range(item * 2, job.keys * form.limbs())
                .step_by(items * 2)
                .run(|at| job.sums.at(at).store_vector(&zeros, Access::Plain));
        })
    }
}
