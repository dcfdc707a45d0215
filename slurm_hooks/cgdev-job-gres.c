/*
 * Asks slurmctld which GRES a running job has. It prints the job's node list and then each node's
 * GRES, ending every field with a NUL. Unlike scontrol's text, no job name or comment can get
 * among them. It is a program of its own so that cgdev can give up on a silent controller.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <slurm/slurm.h>

#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
#define JOB_ID(job) ((job)->step_id.job_id)
#define JOB(id) ((slurm_step_id_t){.job_id = (id), .step_het_comp = NO_VAL, .step_id = NO_VAL})
#else
#define JOB_ID(job) ((job)->job_id)
#define JOB(id) (id)
#endif

int main(int argc, char **argv)
{
	job_info_msg_t *jobs;

	if (argc != 2) {
		fputs("usage: cgdev-job-gres JOB | --version\n@SIGNATURE@.\n", stderr);
		return 2;
	}
	if (!strcmp(argv[1], "--version")) {
		printf("slurm %d.%02d.%d\n", SLURM_VERSION_MAJOR(SLURM_VERSION_NUMBER),
		       SLURM_VERSION_MINOR(SLURM_VERSION_NUMBER),
		       SLURM_VERSION_MICRO(SLURM_VERSION_NUMBER));
		return 0;
	}
	uint32_t id = strtoul(argv[1], NULL, 10);

	slurm_init(NULL);
	if (slurm_load_job(&jobs, JOB(id), SHOW_ALL | SHOW_DETAIL | SHOW_LOCAL)) {
		fprintf(stderr, "%s\n", slurm_strerror(errno));
		return 1;
	}
	/* The id of one task of an array also stands for all of them. */
	for (uint32_t i = 0; i < jobs->record_count; i++) {
		slurm_job_info_t *job = &jobs->job_array[i];
		uint32_t state = job->job_state & JOB_STATE_BASE;

		if (JOB_ID(job) != id || (state != JOB_RUNNING && state != JOB_SUSPENDED))
			continue;
		printf("%s%c", job->nodes ? job->nodes : "", 0);
		for (uint32_t node = 0; node < job->gres_detail_cnt; node++)
			printf("%s%c", job->gres_detail_str[node] ? job->gres_detail_str[node] : "", 0);
	}
	return fflush(stdout) ? 1 : 0;
}
