//! Running a program on rows of any length.
//!
//! A device holds a limited span of a row at once. A longer row is cut into segments, whose length is a power of two so
//! that each is a whole subtree of the row's sum. The span therefore never changes a bit.

use std::sync::{Arc, OnceLock};

use super::cpu::Script;
use super::geometry::{Geometry, ROWS};
use crate::Result;
use crate::device::Buffer;
use crate::expr::program::{Action, Builder, Extent, Primitive, Program, Step, Store, Value};

/// A program, with what has been derived from it.
pub(super) struct Pass {
    pub program: Arc<Program>,
    pub script: OnceLock<Script>,
    split: OnceLock<Box<Split>>,
}

/// A program's first round of collective steps, as passes over segments. They use slots after the program's own.
struct Split {
    /// Writes each step's result for each segment.
    partial: Pass,
    /// Combines those into a value for each row, or for a scan into each segment's start. `None` if `rest` does it.
    combine: Option<Pass>,
    rest: Pass,
}

/// How rows are cut, where a device cannot hold them whole.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub segments: usize,
    /// Whether the device walks across rows.
    pub across: bool,
}

/// A device's way of running passes.
pub(super) trait Engine {
    /// How work is shared out.
    type Tile;

    fn tile(&self, program: &Program, geometry: &Geometry) -> (Self::Tile, Option<Cut>);

    /// The address of new memory, and what must be kept for as long as that is used.
    fn scratch(&self, bytes: usize) -> Result<(u64, Option<Buffer>)>;

    /// Runs `pass`, in which collective steps see one segment each.
    ///
    /// # Safety
    /// As for [`run`].
    unsafe fn launch(&self, pass: &Pass, geometry: &Geometry, tile: &Self::Tile) -> Result<()>;
}

/// # Safety
/// Each operand is valid on the engine's device for what the program does with its slot, and nothing that is written overlaps
/// anything else, except an input element for element.
pub(super) unsafe fn run<E: Engine>(engine: &E, pass: &Pass, mut geometry: Geometry) -> Result<()> {
    let program = &pass.program;
    if program.rounds == 0
        && let Some(head) = geometry.take_head(program.stores[0].slot)
    {
        // SAFETY: the caller's promise.
        unsafe { run(engine, pass, head) }?;
    }
    let (tile, cut) = engine.tile(program, &geometry);
    // SAFETY: the caller's promise.
    let Some(Cut { segments, across }) = cut else { return unsafe { engine.launch(pass, &geometry, &tile) } };

    let split = pass.split.get_or_init(|| Box::new(Split::of(program)));
    let mut scratch = Vec::new();
    let mut add_slots = |geometry: &mut Geometry, segments: usize| {
        program.steps[program.first_round()].iter().try_for_each(|step| {
            let (address, memory) = engine.scratch(geometry.count(ROWS) * segments * step.dtype.size())?;
            geometry.operands.push(geometry.per_segment(address, step.dtype, segments, across));
            scratch.extend(memory);
            Ok::<_, crate::Error>(())
        })
    };
    // SAFETY: the caller's promise, and the new slots are scratch of the right types that is written before it is read.
    unsafe {
        add_slots(&mut geometry, segments)?;
        engine.launch(&split.partial, &geometry, &tile)?;
        let Some(combine) = &split.combine else {
            return run(engine, &split.rest, geometry.of_segments(segments, across));
        };
        add_slots(&mut geometry, if program.has_scan() { segments } else { 1 })?;
        run(engine, combine, geometry.of_segments(segments, across))?;
        if program.has_scan() {
            engine.launch(&split.rest, &geometry, &tile)
        } else {
            run(engine, &split.rest, geometry)
        }
    }
}

impl Pass {
    pub(super) fn new(program: Program) -> Pass {
        Pass { program: Arc::new(program), script: OnceLock::new(), split: OnceLock::new() }
    }
}

/// A copy of `program`'s steps, in which `replace` makes each one of the first round, given its number and operand.
fn rewritten(program: &Program, mut replace: impl FnMut(&mut Builder, usize, Value) -> Value) -> (Builder, Vec<Value>) {
    let (mut builder, mut values, first) = (Builder::default(), Vec::<Value>::new(), program.first_round());
    for (index, step) in program.steps.iter().enumerate() {
        values.push(if first.contains(&index) {
            replace(&mut builder, index - first.start, values[step.operands[0]])
        } else {
            builder.push(Step { operands: step.operands.iter().map(|&operand| values[operand]).collect(), ..*step })
        });
    }
    (builder, values)
}

impl Split {
    fn of(program: &Program) -> Split {
        let steps = &program.steps[program.first_round()];
        let (partials, combined, end) = (program.slots, program.slots + steps.len(), program.slots + 2 * steps.len());
        let combiner =
            |number: usize| if let Action::Reduce(combine) = steps[number].action { combine } else { Primitive::Add };
        let store = |builder: &mut Builder, slot, value| {
            let Step { dtype, extent, .. } = *builder.step(value);
            builder.store(Store { slot, value, dtype, extent });
            value
        };
        let over_partials = |builder: &mut Builder, number: usize| {
            let partial = builder.load(partials + number, steps[number].dtype, Extent::Element);
            if program.has_scan() { builder.scan(partial, None) } else { builder.reduce(combiner(number), partial) }
        };

        let (partial, _) = rewritten(program, |builder, number, operand| {
            let value = builder.reduce(combiner(number), operand);
            store(builder, partials + number, value)
        });
        let combine = (!program.only_reduces()).then(|| {
            let (builder, _) = rewritten(program, |builder, number, _| {
                let value = over_partials(builder, number);
                store(builder, combined + number, value)
            });
            Pass::new(builder.finish(end))
        });
        let (mut rest, values) = rewritten(program, |builder, number, operand| {
            if combine.is_none() {
                return over_partials(builder, number);
            }
            let value = builder.load(combined + number, steps[number].dtype, Extent::Row);
            if program.has_scan() { builder.scan(operand, Some(value)) } else { value }
        });
        program.stores.iter().for_each(|store| rest.store(Store { value: values[store.value], ..*store }));
        let rest = Pass::new(rest.finish(if combine.is_some() { end } else { combined }));
        Split { partial: Pass::new(partial.finish(combined)), combine, rest }
    }
}
