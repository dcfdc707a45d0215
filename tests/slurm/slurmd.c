/*
 * Stands in for slurmd as the hooks' parent: it runs each line of its input. With -G or -V it runs
 * the script that has its own path and ".real".
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	char line[65536] = "";

	if (argc > 1 && (!strcmp(argv[1], "-G") || !strcmp(argv[1], "-V")))
		return readlink("/proc/self/exe", line, 4096) < 0 || setenv("NAME", argv[0], 1) ||
		       execv(strcat(line, ".real"), argv);
	while (fgets(line, sizeof line, stdin)) {
		printf("%d\n", WEXITSTATUS(system(line)));
		fflush(stdout);
	}
	return 0;
}
