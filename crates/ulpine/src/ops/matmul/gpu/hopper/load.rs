//! The loader: one thread that starts bulk copies, and its whole warpgroup where an operand is gathered.

use ulpine_kernel::hopper::*;
use ulpine_kernel::prelude::*;

use super::super::guard::Line;
use super::super::layout::{BLOCK_BYTES, GROUP, STEP};
use super::super::mapped::{Gathered, Source};
use super::super::tiling::Work;
use super::Pipeline;

impl Pipeline<'_> {
    /// The groups of lines that a tile reads on one side.
    fn groups(&self, tile: &Work, side: usize) -> Vec<Val<u32>> {
        (0..self.spec.shape.tile[side] / GROUP).map(|number| self.tiling.group(tile, side, number)).collect()
    }

    pub(super) fn load(&self) {
        let spec = self.spec;
        let (stages, lines) = (self.ring.cursor(), self.lines.map(|(ring, _)| ring.cursor()));
        self.tiling.for_each_tile(|tile| {
            let first_blocks = [0, 1].map(|side| {
                let first_group = self.tiling.operands[side].0.first_group(tile.batch);
                self.groups(tile, side)
                    .into_iter()
                    .map(|group| (first_group + group) * self.tiling.steps)
                    .collect::<Vec<_>>()
            });
            // The addresses above are made while the operands are still being packed.
            await_previous_kernel();
            for_range(tile.first_step, tile.end_step, |step| {
                let (slot, full) = stages.next_to_fill();
                let stage = self.stages.at(slot * (spec.stage_bytes() / 2));
                when(constant(!spec.gathers()) | thread_index().eq(0), || {
                    let copied = [0, 1].into_iter().filter(|side| !spec.readings[*side].is_gathered());
                    full.arrive_expecting(
                        copied.map(|side| spec.encoding.planes() * spec.plane_bytes(side)).sum::<u32>(),
                    );
                    for (side, first_blocks) in first_blocks.iter().enumerate() {
                        match self.sources[side] {
                            Source::Packed => self.load_packed(side, first_blocks, step, stage, full),
                            Source::Mapped(map) => self.load_mapped(side, map, tile, step, stage, full),
                            Source::Gathered(_) => {}
                        }
                    }
                });
                if spec.gathers() {
                    self.gather(tile, step, stage);
                    proxy_fence();
                    full.arrive();
                }
            });
            if let (Some(guard), Some((_, shared)), Some(lines)) = (&self.tiling.guard, self.lines, &lines) {
                let (slot, full) = lines.next_to_fill();
                full.arrive_expecting(spec.line_floats() * 4);
                let groups = [0, 1]
                    .into_iter()
                    .flat_map(|side| self.groups(tile, side).into_iter().map(move |group| (side, group)));
                for (place, (side, group)) in (0..).zip(groups) {
                    let from = guard.line(side, tile.batch, group * GROUP);
                    full.bulk_copy(
                        shared.at(slot * spec.line_floats() + place * 2 * GROUP),
                        from,
                        GROUP * Line::BYTES,
                        None,
                    );
                }
            }
        });
        if spec.shape.cluster() > 1 {
            // The block must outlive its partner's last releases.
            for_range(0, self.ring.slots, |_| _ = stages.next_to_fill());
        }
    }

    fn load_mapped(
        &self,
        side: usize,
        map: Mapped,
        tile: &Work,
        step: Val<u32>,
        stage: Shared<Untyped>,
        full: Mbarrier,
    ) {
        // What only one tile reads should not push other data out of the cache.
        let streams = [self.tiling.epilogue.n, self.tiling.epilogue.m][side].le(self.spec.shape.tile[1 - side]);
        let (matrix, sharers) =
            (tile.batch.min(map.matrices - 1), if side == 1 { self.spec.shape.cluster() } else { 1 });
        for (number, (to, [column, row])) in (0..).zip(self.boxes(side, tile, step, stage)) {
            let copy = |blocks| full.box_copy(to, map, [column, row, matrix], streams, blocks);
            match sharers {
                1 => copy(None),
                _ => when(cluster_rank().eq(number % sharers), || copy(Some(constant((1 << sharers) - 1)))),
            }
        }
    }

    /// Each of one side's boxes in a stage, with its first column and row in the operand.
    fn boxes(
        &self,
        side: usize,
        tile: &Work,
        step: Val<u32>,
        stage: Shared<Untyped>,
    ) -> Vec<(Shared<Untyped>, [Val<u32>; 2])> {
        let (spec, lines) = (self.spec, (0..self.spec.shape.tile[side]).step_by(GROUP as usize));
        let corner = |line: u32| spec.readings[side].oriented(step * STEP, tile.corner[side] + line);
        lines.map(|line| (stage.plus(spec.plane_offset(side, 0) / 2 + line * STEP), corner(line))).collect()
    }

    fn gather(&self, tile: &Work, step: Val<u32>, stage: Shared<Untyped>) {
        let mut boxes = Vec::new();
        for (side, source) in self.sources.iter().enumerate() {
            if let Source::Gathered(operand) = source {
                boxes.extend(self.boxes(side, tile, step, stage).into_iter().map(|each| (operand, each)));
            }
        }
        // As many are in flight as the registers hold.
        for boxes in boxes.chunks(4 / self.spec.shape.resident() as usize) {
            let read = Vec::from_iter(
                boxes.iter().map(|(operand, (_, [column, row]))| operand.read([*column, *row, tile.batch])),
            );
            boxes.iter().zip(read).for_each(|((_, (to, _)), pairs)| Gathered::write(&pairs, *to));
        }
    }

    fn load_packed(
        &self,
        side: usize,
        first_blocks: &[Val<u32>],
        step: Val<u32>,
        stage: Shared<Untyped>,
        full: Mbarrier,
    ) {
        let (operand, plane_len, step) =
            (self.tiling.operands[side].0, self.tiling.operands[side].1.opaque(), step.opaque());
        for plane in 0..self.spec.encoding.planes() {
            for (group, first_block) in (0..).zip(first_blocks) {
                let block = (*first_block + step).cast::<u64>() * u64::from(BLOCK_BYTES / 2);
                let from = operand.first.at(plane_len * u64::from(plane) + block);
                let to = stage.plus((self.spec.plane_offset(side, plane) + group * BLOCK_BYTES) / 2);
                full.bulk_copy(to, from, BLOCK_BYTES, None);
            }
        }
    }
}
