//! Matmul on a GPU: picks a plan, cuts the product into panels that fit, and queues the kernels.

mod bound;
mod chain;
mod cost;
mod direct;
mod dots;
mod doubles;
mod epilogue;
mod feed;
mod fma;
mod gather;
mod grid;
mod guard;
mod hopper;
mod layout;
mod listing;
mod mapped;
mod merge;
mod pack;
mod params;
mod patches;
mod plan;
mod portable;
mod prepacked;
mod redo;
mod refined;
mod request;
mod ring;
mod shapes;
mod slices;
mod tensor;
mod tiling;
mod tuned;
mod vectors;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub use bound::error_constant;
use chain::Chains;
use cost::Machine;
use dots::Dots;
use doubles::Doubles;
use fma::Fma;
use hashbrown::HashMap;
use layout::{GROUP, PackedLines};
pub(crate) use listing::kernels;
use mapped::Reading;
use merge::{Layers, Merge};
use patches::Patches;
use plan::Plan;
pub(super) use prepacked::Prepacked;
use request::Request;
use tensor::{Feed, RedoPlan, TensorRun};
use tiling::TensorShape;
use vectors::Spread;

use super::Explanation;
use super::product::{Extent, Product};
use crate::array::RawArray;
use crate::device::{Buffer, Queue};
use crate::policy::Policy;
use crate::{DType, Error, Result};

/// A panel has at most this many outputs, so that kernels can count them in 32 bits.
const MOST_OUTPUTS: usize = 1 << 30;

/// The plans that one request allows, best first.
struct Ranking {
    plans: Vec<Plan>,
    redo: Option<RedoPlan>,
    /// The plan to use as of one generation of the tuner's winners.
    tuned: Cell<Option<(u64, Plan)>>,
}

/// Ranking takes microseconds, so each thread remembers this many requests. The policy is part of a request.
const REMEMBERED: usize = 1024;

thread_local! {
    /// By the address of the device's facts, which last as long as the process.
    static RANKINGS: RefCell<HashMap<(usize, Request), Rc<Ranking>>> = RefCell::default();
}

/// One call's products on a GPU.
pub(super) struct GpuCall<'a> {
    queue: &'a Queue,
    request: Request,
    ranking: Rc<Ranking>,
    packed_b: Option<PackedLines>,
    plan: Plan,
    scratch_budget: usize,
    /// The size of an operand that was copied first, which counts as scratch memory.
    gathered_values: usize,
}

impl<'a> GpuCall<'a> {
    pub(super) fn new(
        queue: &'a Queue,
        [a, b]: [&RawArray; 2],
        extent: Extent,
        policy: &Policy,
        packed_b: Option<&Prepacked>,
        scratch_budget: usize,
    ) -> Result<Self> {
        let (precision, determinism) = (policy.precision, policy.determinism);
        let (dtype, k_axes) = (a.dtype, [(a, a.layout.rank() - 1), (b, b.layout.rank().saturating_sub(2))]);
        let strided = k_axes.map(|(operand, axis)| operand.layout.strides()[axis] != 1);
        let request = Request { dtype, extent, precision, determinism, b_is_packed: packed_b.is_some(), strided };
        let ranking = RANKINGS.with_borrow_mut(|rankings| {
            if rankings.len() > REMEMBERED {
                rankings.clear();
            }
            let rank = || Ranking {
                plans: request.ranked(queue.target(), queue.info().multiprocessors),
                redo: RedoPlan::new(queue, &request),
                tuned: Cell::new(None),
            };
            rankings
                .entry((std::ptr::from_ref(queue.info()).addr(), request))
                .or_insert_with(|| Rc::new(rank()))
                .clone()
        });
        let plan = *ranking.plans.first().ok_or_else(|| {
            Error::Unavailable(format!(
                "no {dtype} matmul kernel meets `{precision}` and `{determinism}` on {}",
                queue.target().name
            ))
        })?;
        let packed_b = packed_b.map(|packed| packed.begin_read(queue)).transpose()?;
        Ok(GpuCall { queue, request, ranking, packed_b, plan, scratch_budget, gathered_values: 0 })
    }

    pub(super) fn kernels(&self) -> Vec<String> {
        self.ranking.plans.iter().map(Plan::to_string).collect()
    }

    /// Uses the plan of this name, if the policy allows it.
    pub(super) fn force(&mut self, name: &str) -> bool {
        self.ranking.plans.iter().find(|plan| plan.to_string() == name).map(|plan| self.plan = *plan).is_some()
    }

    /// Queues one of the call's products. With an `explanation` to fill, it also waits for it.
    ///
    /// # Safety
    /// The product's matrices are valid on the queue, and C overlaps neither itself nor an input.
    pub(super) unsafe fn run(&self, product: &Product, mut explanation: Option<&mut Explanation>) -> Result<()> {
        let product = &self.oriented(product);
        let steps = self.steps(product)?;
        let (size, scratch, bytes) = self.panels(product, &steps)?;
        for batch in (0..product.batch).step_by(size[0]) {
            for row in (0..product.m).step_by(size[1]) {
                for column in (0..product.n).step_by(size[2]) {
                    let panel = product.part([batch, row, column], size);
                    let packed_b = self.packed_b.map(|packed| packed.starting_at(column));
                    // SAFETY: the caller's promise; no panel needs more scratch than the first.
                    unsafe { self.launch(&steps, &panel, packed_b, scratch.address()) }?;
                    if let (Some(explanation), Steps::Tensor(_), DType::F32) = (&mut explanation, &steps, product.dtype)
                    {
                        explanation.redone += self.read_count(scratch.address())?;
                    }
                }
            }
        }
        if let Some(explanation) = explanation {
            (explanation.kernel, explanation.precision) = (self.plan.to_string(), self.plan.precision());
            explanation.scratch_bytes = explanation.scratch_bytes.max((bytes + self.gathered_bytes()) as u64);
        }
        Ok(())
    }

    /// The product or its transpose, whichever suits the plan. Kernels store fastest along C's rows.
    fn oriented(&self, product: &Product) -> Product {
        let transposes = match self.plan {
            Plan::Fma { shape, .. } if shape.is_thin() => shape.transposes(product.m, product.n),
            Plan::Doubles { shape, .. } if shape.is_thin() => product.n < product.m,
            Plan::Vectors { .. } => product.n < product.m,
            Plan::Tensor { .. } if self.packed_b.is_some() => false,
            _ => !product.c.runs_along_rows() && product.n > 1,
        };
        if transposes { product.transposed() } else { *product }
    }

    fn steps(&self, product: &Product) -> Result<Steps> {
        let layers = self.plan.layers(product.k);
        let (feed, segment_steps) = match self.plan {
            Plan::Chains { .. } | Plan::Dots | Plan::Doubles { .. } | Plan::Fma { .. } | Plan::Patches => {
                return Ok(Steps::Fma(layers));
            }
            Plan::Vectors { strands } => return Ok(Steps::Vectors(Spread::of(product, strands))),
            Plan::Tensor { encoding, shape, segment_steps, .. } => {
                let readings =
                    if shape.maps(encoding) { self.readings(product, shape, layers) } else { [Reading::Packed; 2] };
                let shape = shape.paired_if_faster(product, readings, layers, self.queue.info().multiprocessors);
                (Feed::Packed(encoding, shape, readings), segment_steps)
            }
            Plan::Direct { shape, segment_steps } => (Feed::Direct(shape), segment_steps),
        };
        let redo = self.ranking.redo.ok_or_else(|| Error::Unavailable("no kernel can redo doubted outputs".into()))?;
        Ok(Steps::Tensor(TensorRun { feed, segment_steps, layers, redo }))
    }

    /// How the Hopper pipeline is to read 16-bit operands.
    fn readings(&self, product: &Product, shape: TensorShape, layers: Option<usize>) -> [Reading; 2] {
        let Product { m, n, a, b, .. } = *product;
        let sides = [(Some(a), m), (self.packed_b.is_none().then(|| b.transposed()), n)];
        let mapped = sides.map(|(lines, count)| lines.map(|lines| (lines, Reading::of(&lines, count))));
        let unmapped = mapped.map(|side| matches!(side, Some((_, Reading::Packed))));
        let request = Request { extent: product.extent(), ..self.request };
        let gathers = unmapped != [false; 2] && Machine::of(self.queue).gathers(shape, &request, layers, unmapped);
        mapped.map(|side| match side {
            Some((lines, Reading::Packed)) if gathers => Reading::Gathered { along_k: lines.runs_along_rows() },
            Some((_, reading)) => reading,
            None => Reading::Packed,
        })
    }

    /// The largest panel whose scratch memory is within the budget and can be had, with that memory and its size.
    ///
    /// K is never cut, so the bits do not depend on the panels.
    fn panels(&self, product: &Product, steps: &Steps) -> Result<([usize; 3], Buffer, usize)> {
        let allowance = TensorRun::allowance(self.request.extent) - self.gathered_values * size_of::<f32>();
        let budget = allowance.min(self.scratch_budget - self.gathered_bytes());
        let mut size = [product.batch, product.m, product.n];
        loop {
            let smaller = halved(size);
            if size.iter().product::<usize>() <= MOST_OUTPUTS {
                let panel = product.part([0; 3], size);
                let layer_bytes = |layers: Option<usize>| {
                    Layers::bytes(layers.unwrap_or(0) * self.plan.sums(), product.dtype, size.iter().product())
                };
                let bytes = match steps {
                    Steps::Fma(layers) => layer_bytes(*layers),
                    Steps::Vectors(spread) => layer_bytes(spread.layers()),
                    Steps::Tensor(run) => run.scratch_bytes(self.queue, &panel, self.packed_b),
                };
                if bytes <= budget || smaller == size {
                    match Buffer::on_gpu(self.queue, bytes) {
                        Err(Error::OutOfMemory(_)) if smaller != size => {}
                        outcome => return outcome.map(|scratch| (size, scratch, bytes)),
                    }
                }
            }
            size = smaller;
        }
    }

    /// # Safety
    /// As for [`run`](Self::run), with the scratch memory that [`panels`](Self::panels) gave.
    unsafe fn launch(&self, steps: &Steps, panel: &Product, packed_b: Option<PackedLines>, scratch: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match *steps {
                Steps::Tensor(ref run) => run.launch(self.queue, panel, packed_b, scratch),
                Steps::Vectors(spread) => spread.launch(self.queue, panel, scratch),
                Steps::Fma(layers) => {
                    let layers = layers.map(|count| Layers { address: scratch, count, refined: self.plan.sums() > 1 });
                    match self.plan {
                        Plan::Fma { shape, .. } => Fma::launch(self.queue, shape, panel, layers.as_ref())?,
                        Plan::Doubles { shape, chain, .. } => {
                            Doubles::launch(self.queue, shape, chain, panel, layers.as_ref())?
                        }
                        Plan::Patches => Patches::launch(self.queue, panel)?,
                        Plan::Dots => Dots::launch(self.queue, panel)?,
                        _ => Chains::launch(self.queue, panel, layers.as_ref())?,
                    }
                    layers.iter().try_for_each(|layers| Merge::launch(self.queue, panel, layers, None))
                }
            }
        }
    }

    fn read_count(&self, scratch: u64) -> Result<u64> {
        let mut count = 0u64;
        // SAFETY: a tensor-core run keeps its count at the start of its scratch memory.
        unsafe {
            self.queue.backend().download((&raw mut count).cast(), scratch, size_of::<u64>(), self.queue.stream())
        }?;
        Ok(count)
    }
}

/// The kernels that a plan launches.
enum Steps {
    /// One that adds by fused multiply-adds, and a merge of this many layers.
    Fma(Option<usize>),
    Tensor(TensorRun),
    Vectors(Spread),
}

/// A panel of about half the size, or the same one if it is a single pair of groups.
fn halved([batch, m, n]: [usize; 3]) -> [usize; 3] {
    let half = |lines: usize| lines.div_ceil(2).next_multiple_of(GROUP as usize).min(lines);
    match () {
        () if batch > 1 => [batch.div_ceil(2), m, n],
        () if m >= n => [batch, half(m), n],
        () => [batch, m, half(n)],
    }
}
