//! Packing: scales, splits and lays out both operands in one launch, and gathers what the guard needs.
//!
//! No value can be split before its line's largest magnitude is known. So a *team*, which is a block or a cluster,
//! holds whole lines in its registers and agrees on their maxima through shared memory. Memory is then read once in any
//! layout, and only what does not fit is read twice.

use ulpine_kernel::prelude::*;

use super::super::product::Matrices;
use super::bound;
use super::guard::{Line, faint_below, weight_of_faint};
use super::layout::{BLOCK_BYTES, CORE, CORE_BYTES, Encoding, GROUP, LOW_SCALE, PackedLines, STEP};
use super::params::{MatricesParam, extreme};
use crate::device::{Args, Grid, KernelSpec, Queue};
use crate::ops::divisor::Divisor;
use crate::{Precision, Result};

const PRECISIONS: [Precision; 2] = [Precision::Fp32, Precision::Tf32];

/// One operand to pack.
#[derive(Clone, Copy)]
pub(super) struct Job {
    /// A line is a row of these.
    pub from: Matrices,
    pub lines: usize,
    pub to: PackedLines,
}

impl Job {
    fn octets(&self) -> u32 {
        self.to.steps as u32 * (STEP / CORE)
    }

    /// The fewest lines that pack at full speed. Along K, two fill a sector of the output, and staying in one block saves
    /// more than wider stores would. Across K, it takes 32 to read whole cache lines.
    fn least_lines(&self) -> u32 {
        if self.from.runs_along_rows() { 2 } else { 32 }
    }

    /// Whether a team with `room` for that many octets can hold enough lines whole. Half cache lines beat reading twice.
    fn fits(&self, room: u32) -> bool {
        room / self.octets() >= self.least_lines().min(16)
    }

    fn lines_per_team(&self, room: u32) -> u32 {
        if self.fits(room) { 1 << (room / self.octets()).min(GROUP).ilog2() } else { self.least_lines() }
    }

    fn room_wanted(&self) -> u32 {
        self.octets() * self.least_lines()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pack {
    pub encoding: Encoding,
    /// Small blocks overlap one another's reads and writes better, where they can hold whole lines.
    pub threads: u32,
    /// Each thread's *octets*: the 8 values that make a line's part of a core. With fewer, twice the threads fit.
    pub held: u32,
}

impl Pack {
    /// The octets that a block holds.
    fn room(&self) -> u32 {
        self.threads * self.held
    }

    /// Packs one operand or two, and clears the `u64` at `counter`.
    ///
    /// # Safety
    /// The jobs' matrices and the counter are valid on `queue`.
    pub(super) unsafe fn launch(queue: &Queue, jobs: &[Job], k: usize, counter: u64) -> Result<()> {
        let wanted = jobs.iter().map(Job::room_wanted).max().unwrap_or(1);
        let most_blocks = queue.target().cluster_blocks;
        let light = Pack { encoding: jobs[0].to.encoding, threads: if wanted <= 256 { 128 } else { 256 }, held: 4 };
        let fits = jobs.iter().all(|job| job.fits(most_blocks * light.room()));
        let kernel = if fits { light } else { Pack { held: 8, ..light } };
        let cluster = wanted.div_ceil(kernel.room()).min(most_blocks);
        let (mut args, mut clusters) = (Args::new(), [0; 2]);
        for (job, clusters) in [&jobs[0], &jobs[jobs.len() - 1]].into_iter().zip(&mut clusters) {
            let team = if job.room_wanted() <= kernel.room() { 1 } else { cluster };
            let teams = job.to.matrices * job.to.groups * (GROUP / job.lines_per_team(team * kernel.room())) as usize;
            *clusters = teams.div_ceil((cluster / team) as usize);
            JobParam::push(job, [team, kernel.room()], k, &mut args);
        }
        args.value(k as u32).value(clusters[0] as u32 * cluster).pointer(counter);
        PRECISIONS.iter().for_each(|precision| _ = args.value(weight_of_faint(queue.target(), *precision, k)));
        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe { queue.launch(&kernel, Grid::of_clusters(clusters[..jobs.len()].iter().sum(), cluster), &args) }
    }
}

/// Elements in a 16-byte read.
fn read_width(dtype: DType) -> u32 {
    16 / dtype.size() as u32
}

/// A [`Job`] inside the kernel.
struct JobParam {
    from: MatricesParam,
    lines: Val<u32>,
    padded_lines: Divisor,
    /// Through the whole batch.
    all_lines: Val<u32>,
    team_blocks: Divisor,
    /// A *round* is as much of a line as the team's registers hold.
    rounds: Val<u32>,
    in_vectors: Val<bool>,
    /// The base-2 logarithms of the lines that a team packs, and of those that neighbouring threads read.
    team_bits: Val<u32>,
    neighbour_bits: Val<u32>,
    planes: Global<u8>,
    plane_bytes: Val<u64>,
    tables: [Global<f32>; 2],
}

impl JobParam {
    fn declare(dtype: DType) -> JobParam {
        JobParam {
            from: MatricesParam::declare("operand", dtype),
            lines: param("lines"),
            padded_lines: Divisor::declare("padded_lines"),
            all_lines: param("all_lines"),
            team_blocks: Divisor::declare("team_blocks"),
            rounds: param("rounds"),
            in_vectors: param("in_vectors"),
            team_bits: param("team_bits"),
            neighbour_bits: param("neighbour_bits"),
            planes: pointer_param("planes"),
            plane_bytes: param("plane_bytes"),
            tables: PRECISIONS.map(|_| pointer_param("table")),
        }
    }

    fn push(job: &Job, [team_blocks, block_room]: [u32; 2], k: usize, args: &mut Args) {
        let (room, padded_lines) = (team_blocks * block_room, job.to.groups * GROUP as usize);
        let (dtype, lines) = (job.to.encoding.source(), job.lines_per_team(room));
        let in_vectors =
            job.from.has_aligned_rows(dtype, read_width(dtype)) && k.is_multiple_of(read_width(dtype) as usize);
        let neighbours = if job.from.runs_along_rows() { lines.min(CORE) } else { lines };
        MatricesParam::push(&job.from, args);
        Divisor::push(padded_lines, args.value(job.lines as u32));
        Divisor::push(team_blocks as usize, args.value((job.to.matrices * padded_lines) as u32));
        args.value(job.octets().div_ceil(room / lines))
            .value(in_vectors)
            .value(lines.ilog2())
            .value(neighbours.ilog2());
        args.pointer(job.to.address).value(job.to.plane_bytes() as u64);
        PRECISIONS.iter().for_each(|precision| _ = args.pointer(job.to.lines(*precision)));
    }

    fn either(is_a: Val<bool>, a: &JobParam, b: &JobParam) -> JobParam {
        JobParam {
            from: MatricesParam {
                first: select(is_a, a.from.first, b.from.first),
                batch_stride: select(is_a, a.from.batch_stride, b.from.batch_stride),
                row_stride: select(is_a, a.from.row_stride, b.from.row_stride),
                column_stride: select(is_a, a.from.column_stride, b.from.column_stride),
            },
            lines: select(is_a, a.lines, b.lines),
            padded_lines: Divisor::either(is_a, a.padded_lines, b.padded_lines),
            all_lines: select(is_a, a.all_lines, b.all_lines),
            team_blocks: Divisor::either(is_a, a.team_blocks, b.team_blocks),
            rounds: select(is_a, a.rounds, b.rounds),
            in_vectors: select(is_a, a.in_vectors, b.in_vectors),
            team_bits: select(is_a, a.team_bits, b.team_bits),
            neighbour_bits: select(is_a, a.neighbour_bits, b.neighbour_bits),
            planes: select(is_a, a.planes, b.planes),
            plane_bytes: select(is_a, a.plane_bytes, b.plane_bytes),
            tables: [0, 1].map(|i| select(is_a, a.tables[i], b.tables[i])),
        }
    }
}

/// One thread's share of one line.
struct Share {
    job: JobParam,
    /// The line's place among the team's, and among the operand's, counted through the batch.
    local: Val<u32>,
    line: Val<u32>,
    from: Global<Untyped>,
    to: Global<u8>,
    /// K, or 0 in a line that is padding.
    k: Val<u32>,
    has_whole_octets: Val<bool>,
    first_octet: Val<u32>,
    octet_stride: Val<u32>,
    octets: Val<u32>,
    held: Vec<Var<Untyped>>,
}

impl Share {
    fn new(job: JobParam, &Pack { threads, held, .. }: &Pack, block: Val<u32>, k: Val<u32>) -> Share {
        let [team, rank] = job.team_blocks.divide(block);
        return_if((team << job.team_bits).ge(job.all_lines));
        let low_bits = |value: Val<u32>, bits: Val<u32>| value & ((constant(1u32) << bits) - 1);
        let slot_bits = constant(threads.ilog2()) - job.team_bits;
        let beyond_neighbours = thread_index() >> job.neighbour_bits;
        let local =
            low_bits(thread_index(), job.neighbour_bits) + (beyond_neighbours >> slot_bits << job.neighbour_bits);

        let line = (team << job.team_bits) + local;
        let ([matrix, in_matrix], steps) = (job.padded_lines.divide(line), k.div_ceil(STEP));
        let in_block = line % GROUP / CORE * (STEP / CORE * CORE_BYTES) + line % CORE * (CORE_BYTES / CORE);
        let zero = constant_of(job.from.first.dtype(), 0);
        Share {
            local,
            line,
            from: job.from.at(matrix, in_matrix, constant(0)),
            to: job.planes.at((line / GROUP).cast::<u64>() * steps.cast::<u64>() * u64::from(BLOCK_BYTES)).at(in_block),
            k: select(in_matrix.lt(job.lines), k, 0),
            has_whole_octets: (k % CORE).eq(0),
            first_octet: (rank << slot_bits) + low_bits(beyond_neighbours, slot_bits),
            octet_stride: job.team_blocks.value << slot_bits,
            octets: steps * (STEP / CORE),
            held: (0..held * CORE).map(|_| Var::new(zero)).collect(),
            job,
        }
    }

    /// Each held octet's number in the line, and its values.
    fn octets_of(&self, round: Val<u32>) -> impl Iterator<Item = (Val<u32>, &[Var<Untyped>])> {
        let first = self.first_octet + round * (self.held.len() as u32 / CORE) * self.octet_stride;
        (0..).zip(self.held.chunks(CORE as usize)).map(move |(i, held)| (first + self.octet_stride * i, held))
    }

    fn read(&self, round: Val<u32>) {
        // Each `span` of values exists or not as a whole.
        let read_by = |width: u32, span: u32, stride: Val<i64>| {
            let zero = constant_of(self.from.dtype(), 0);
            for (octet, held) in self.octets_of(round) {
                let left = (self.k - octet * CORE).cast::<i32>();
                let mut from = self.from.at((octet * CORE).cast::<i64>() * stride);
                for (k, held) in (0..).step_by(width as usize).zip(held.chunks(width as usize)) {
                    let values =
                        from.load_vector_if(width as usize, left.gt((k / span * span) as i32), zero, Access::ReadOnly);
                    held.iter().zip(values).for_each(|(held, value)| held.set(value));
                    from = from.at(stride * i64::from(width));
                }
            }
        };
        let (width, stride) = (read_width(self.from.dtype()), self.job.from.column_stride);
        let one_by_one = || if_else(self.has_whole_octets, || read_by(1, CORE, stride), || read_by(1, 1, stride));
        if_else(self.job.in_vectors, || read_by(width, width, constant(1)), one_by_one);
    }

    /// Writes each held octet as the four words that `encode` gives for each plane.
    fn write(&self, round: Val<u32>, encode: impl Fn([Val<Untyped>; 2]) -> Vec<Val<u32>>) {
        for (octet, held) in self.octets_of(round) {
            when(octet.lt(self.octets), || {
                let words: Vec<_> = held.chunks(2).map(|pair| encode([pair[0].get(), pair[1].get()])).collect();
                let (step, core) = (octet / (STEP / CORE), octet % (STEP / CORE));
                let to = self.to.at(step * BLOCK_BYTES + core * CORE_BYTES);
                for plane in 0..words[0].len() {
                    let words: Vec<_> = words.iter().map(|planes| planes[plane]).collect();
                    to.at(self.job.plane_bytes * plane as u64).cast_pointer().store_vector(&words, Access::Plain);
                }
            });
        }
    }

    /// Reads the line, leaving its last round in registers, and gives the bits of its largest magnitude.
    fn find_top(&self, tops: Shared<u32>) -> Val<u32> {
        // As integers, magnitudes keep their order and NaN is the greatest.
        let top = Var::new(0u32);
        for_range(0, self.job.rounds, |round| {
            self.read(round);
            self.held.iter().for_each(|held| top.update(|top| top.max(held.get().reinterpret::<u32>() & 0x7fff_ffff)));
        });
        sync_block();
        tops.at(self.local).atomic_max(top);
        self.sync_team();
        self.over_team(tops, Val::max)
    }

    fn is_in_cluster(&self) -> Val<bool> {
        self.job.team_blocks.value.gt(1)
    }

    fn sync_team(&self) {
        if_else(self.is_in_cluster(), sync_cluster_shared, sync_block);
    }

    /// Combines this line's entries of `array` in the team's blocks.
    fn over_team(&self, array: Shared<u32>, combine: fn(Val<u32>, Val<u32>) -> Val<u32>) -> Val<u32> {
        let (ours, all) = (array.at(self.local), Var::unset());
        let entry = |rank: u32| {
            ours.in_block(constant(rank).min(cluster_blocks() - 1)).load_if(cluster_blocks().gt(rank), 0, Access::Plain)
        };
        let in_cluster = || all.set((0..target().cluster_blocks).map(entry).fold(constant(0), combine));
        if_else(self.is_in_cluster(), in_cluster, || all.set(ours.load()));
        all.get()
    }

    fn scale_and_split(&self, encoding: Encoding, weights: [Val<f32>; 2]) {
        let [tops, all_nonzeros, all_clear] =
            ["tops", "nonzeros", "clear"].map(|name| shared_array::<u32>(name, GROUP));
        when(thread_index().lt(GROUP), || {
            [tops, all_nonzeros, all_clear].iter().for_each(|array| array.at(thread_index()).store(0))
        });
        let top = self.find_top(tops);

        let (scale, nonzeros, clear) = (Line::scale(top), Var::new(0f32), Var::new(0f32));
        let report = || {
            for (all, ours) in [(all_nonzeros, nonzeros), (all_clear, clear)] {
                all.at(self.local).atomic_add(ours.get().cast::<u32>());
            }
            self.sync_team();
            when(self.first_octet.eq(0), || {
                let [nonzeros, clear] =
                    [all_nonzeros, all_clear].map(|all| self.over_team(all, |sum, count| sum + count));
                for ((precision, weight), table) in PRECISIONS.into_iter().zip(weights).zip(self.job.tables) {
                    let line = Line::new(precision, weight, top, nonzeros, nonzeros - clear);
                    table.at(self.line.cast::<u64>() * 2).store_vector(&[line.unscale, line.floor], Access::Plain);
                }
            });
        };
        // Backwards, from the round that is in registers to those least likely to be in the cache.
        for_range(0, self.job.rounds, |done| {
            let round = self.job.rounds - 1 - done;
            when(done.gt(0), || self.read(round));
            let values = Vec::from_iter(self.held.iter().map(|held| held.get().typed::<f32>()));
            let is_clear = |value: Val<f32>| (value * scale).abs().ge(faint_below(target()));
            // Counting in floats takes an instruction less, and is exact at these sizes.
            let count_each = || {
                for value in &values {
                    nonzeros.update(|count| count + value.ne(0.0).cast::<f32>());
                    clear.update(|count| count + is_clear(*value).cast::<f32>());
                }
            };
            let count_all = || [nonzeros, clear].iter().for_each(|all| all.update(|all| all + values.len() as f32));
            // This passes over NaN, whose line is doubted whatever the counts are.
            let least = extreme(values.iter().map(|value| value.abs()), Val::min);
            if_else(any_lane(!is_clear(least)), count_each, count_all);
            self.write(round, |pair| {
                let scaled = pair.map(|value| value.typed::<f32>() * scale);
                // A high part that the matrix units would flush leaves the whole value to the low one.
                let kept = |value: Val<f32>| select(value.abs().lt(half::f16::MIN_POSITIVE.to_f32()), 0.0, value);
                let high = if bound::flushes(target()) { scaled.map(kept) } else { scaled };
                let high = pack_halves(DType::F16, high[0], high[1]);
                let low = (encoding == Encoding::Split).then(|| {
                    let rounded = unpack_halves(DType::F16, high);
                    pack_halves(DType::F16, (scaled[0] - rounded[0]) * LOW_SCALE, (scaled[1] - rounded[1]) * LOW_SCALE)
                });
                [high].into_iter().chain(low).collect()
            });
        });
        report();
        // A block must outlive the others' reads of its shared memory.
        when(self.is_in_cluster(), sync_cluster_shared);
    }
}

impl KernelSpec for Pack {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("matmul_pack", target, Block::of(self.threads).resident(4096 / self.room()), || {
            let [a, b] = [(); 2].map(|()| JobParam::declare(self.encoding.source()));
            let (k, a_blocks, counter) = (param::<u32>("k"), param::<u32>("a_blocks"), pointer_param::<u64>("counter"));
            let weights = PRECISIONS.map(|_| param::<f32>("weight_of_faint"));
            await_previous_kernel();
            release_next_kernel();
            when((block_index() | thread_index()).eq(0), || counter.store(0));

            let is_a = block_index().lt(a_blocks);
            let share = Share::new(
                JobParam::either(is_a, &a, &b),
                self,
                select(is_a, block_index(), block_index() - a_blocks),
                k,
            );
            match self.encoding {
                Encoding::Native(_) => for_range(0, share.job.rounds, |round| {
                    share.read(round);
                    share.write(round, |pair| {
                        let [low, high] = pair.map(|value| value.reinterpret::<u16>().cast::<u32>());
                        vec![low | (high << 16)]
                    });
                }),
                encoding => share.scale_and_split(encoding, weights),
            }
        })
    }
}
